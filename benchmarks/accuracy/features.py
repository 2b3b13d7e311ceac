"""Computes fixed features once, for both sides alike.

The recipes never keep them on disk, since they are as private as the images. The benchmark's data is public.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

Images = np.ndarray | Tensor


class FeatureStore:
    """Features by a hash of the image's pixels, so that every split draws on the same ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.known: dict[str, Tensor] = {}
        self._is_checked = False

    @contextmanager
    def serving(self, model: LightningModule) -> Iterator[None]:
        """Answer `model.embed` from the store. Saves what was added."""
        if not hasattr(model, "embed"):
            yield
            return
        embed, stored = model.embed, self._load()
        with patch.object(model, "embed", lambda images: self._features(images, embed)):
            yield
        if len(self.known) != stored:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            torch.save((list(self.known), torch.stack(list(self.known.values()))), self.path)

    def _load(self) -> int:
        if not self.known and self.path.exists():
            self.known = dict(zip(*torch.load(self.path, mmap=True), strict=True))
        return len(self.known)

    def _features(self, images: Images, embed: Callable[[Images], Tensor]) -> Tensor:
        keys = [hashlib.sha1(np.asarray(image).tobytes()).hexdigest() for image in images]
        if not self._is_checked and keys[0] in self.known:
            self._is_checked = True
            kept, fresh = self.known[keys[0]], embed(images[:1])[0]
            if kept.shape != fresh.shape or not torch.allclose(kept, fresh, atol=1e-3):
                raise SystemExit(f"The recipe's features have changed. Delete {self.path}, and give --again.")
        if new := [place for place, key in enumerate(keys) if key not in self.known]:
            self.known.update(zip((keys[place] for place in new), embed(images[new]), strict=True))
        return torch.stack([self.known[key] for key in keys])


@contextmanager
def feeding_the_head(model: Any, data: Any) -> Iterator[None]:
    """Run the fixed part of `model.forward` once for a run, not once an epoch. The head gets the same numbers."""
    recipe_loader, forward = data.train_dataloader, model.forward

    @cache
    def train_dataloader() -> DataLoader:
        loader = recipe_loader()
        features, labels = loader.dataset.tensors
        inputs = torch.empty(features.shape)
        head, model.head = model.head, nn.Identity()
        for source, target in zip(features.split(128), inputs.split(128), strict=True):
            target.copy_(forward(source))
        model.head = head
        return DataLoader(TensorDataset(inputs, labels), loader.batch_size, shuffle=True)

    with (
        patch.object(data, "train_dataloader", train_dataloader),
        patch.object(model, "forward", lambda inputs: model.head(inputs)),
    ):
        yield
    train_dataloader.cache_clear()
