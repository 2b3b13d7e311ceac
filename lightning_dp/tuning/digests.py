"""Digests of settings and data, by which a resumed search knows that it is the same one."""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_dp.engine.seeding import seeded

_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")


def digest(value: Any) -> str:
    """Of nested containers, tensors, loaders and files by their content, and of anything else by its `repr`."""
    hasher = hashlib.sha256()
    for part in _parts(value):
        hasher.update(part)
    return hasher.hexdigest()[:16]


def digest_of_loaders(trainer: L.Trainer) -> str:
    with seeded(0, trainer.strategy.root_device):  # so that random augmentations repeat
        return digest([trainer.train_dataloader, trainer.val_dataloaders])


def description(thing: object) -> list[Any]:
    """Its class's code and its plain attributes. Not its weights, which are new whenever a script builds it."""
    plain = {name: value for name, value in vars(thing).items() if isinstance(value, str | int | float | tuple)}
    source = ""
    with contextlib.suppress(OSError, TypeError):  # a class typed at a prompt has none
        source = inspect.getsource(type(thing))
    return [repr(thing), source, plain]


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # arrays, pictures and tables
        array = np.asarray(value)
        yield from _parts(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif isinstance(value, DataLoader):
        yield from _parts([value.batch_size, getattr(value.sampler, "indices", None), _rows(value.dataset)])
    elif isinstance(value, Path):
        with value.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()
    elif isinstance(value, Mapping):
        yield from _parts(list(value.items()))
    elif isinstance(value, list | tuple | Iterator):
        for item in value:
            yield from _parts(item)
        yield b"]"
    else:
        yield ascii(_ADDRESS.sub("", repr(value))).encode()


def _rows(dataset: Any) -> Iterable[Any]:
    if type(dataset) is TensorDataset:
        return dataset.tensors
    return iter(dataset) if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(len(dataset)))
