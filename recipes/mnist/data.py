"""The data module: features of real or synthetic digits, computed once."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from ..base import RecipeData
from ..errors import RecipeError, require
from ..splits import is_held_out
from .archives import Digits
from .sources import download_mnist, read_digits
from .synthetic import STROKES, synthetic_digits

if TYPE_CHECKING:
    from .model import DigitClassifier

STEPS_PER_EPOCH = 12
MAX_BATCH = 4096
EVALUATION_BATCH = 1024


class DigitData(RecipeData):
    """Small images with a class each.

    Args:
        path: An .npz, its folder, or a folder in torchvision's layout. Without one, the digits are synthetic.
        download: Let torchvision fetch MNIST into `path`, unless it is there already.
        batch_size: The expected size of a batch in each process. By default the processes together take a twelfth of
            the training images, and at most 4,096.
        test_fraction: The share of images to test on. Unused if the data has a test split.
        validation_fraction: The share of the training split to tune on. Unused if the data has a validation split.
        synthetic_size: The number of synthetic training images.
    """

    max_synthetic_size = 100_000

    def __init__(
        self,
        path: str | None = None,
        download: bool = False,
        batch_size: int | None = None,
        test_fraction: float = 0.2,
        validation_fraction: float = 0.0,
        synthetic_size: int = 6000,
    ) -> None:
        super().__init__(path, batch_size, test_fraction, validation_fraction, synthetic_size)
        require(path is not None or not download, "data.path", path, "the folder to download into")
        self.download = download
        self.datasets: dict[str, TensorDataset] = {}

    @property
    def training_features(self) -> torch.Tensor:
        return self.datasets["training"].tensors[0]

    def prepare_data(self) -> None:
        if self.download and self.path is not None:
            download_mnist(self.path)

    def setup(self, stage: str) -> None:
        if self.datasets:
            return
        model = cast("DigitClassifier", self.trainer.lightning_module)
        # Features are as private as the images, so they stay in memory and are never cached on disk.
        for split, digits in self._hold_out(self._read(model.classes)).items():
            self.datasets[split] = TensorDataset(model.embed(digits.images), torch.from_numpy(digits.labels))
        if self.batch_size is None:
            together = min(len(self.training_features) / STEPS_PER_EPOCH, MAX_BATCH)
            self.batch_size = math.ceil(together / self.trainer.world_size)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.datasets["training"], self.batch_size, shuffle=True)

    def evaluation_loaders(self, split: str) -> list[DataLoader]:
        return [DataLoader(self.datasets[split], EVALUATION_BATCH)] if split in self.datasets else []

    def _read(self, classes: int) -> dict[str, Digits]:
        if self.path is not None:
            return read_digits(self.path, classes)
        require(classes >= len(STROKES), "model.classes", classes, "at least 10 for synthetic digits")
        sizes = {"training": self.synthetic_size, "test": math.ceil(self.synthetic_size / 6)}
        return {split: synthetic_digits(size, seed=split) for split, size in sizes.items()}

    def _hold_out(self, splits: dict[str, Digits]) -> dict[str, Digits]:
        """Make the missing splits. An image's pixels decide its side: its position would depend on the others."""
        for split, fraction in self.fractions.items():
            if split in splits or not fraction:
                continue
            digits = splits["training"]
            chosen = np.array([is_held_out(image.tobytes().hex(), fraction, split) for image in digits.images])
            if chosen.all():
                raise RecipeError(f"No image is left to train on. Lower `data.{split}_fraction`.")
            if chosen.any():
                splits = {**splits, "training": digits.where(~chosen), split: digits.where(chosen)}
        return splits
