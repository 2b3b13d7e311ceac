"""The data module: a folder of graded photographs, or synthetic ones."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, cast

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate
from tqdm import tqdm

from ..errors import RecipeError, require
from .images import load_image
from .labels import Photograph, read_labels
from .partition import split_photographs
from .synthetic import synthetic_photographs

if TYPE_CHECKING:
    from .model import RetinopathyClassifier

SYNTHETIC_TEST_SIZE = 500
EVALUATION_BATCH = 16
MAX_IMAGE_BATCH = 256
MAX_FEATURE_BATCH = 4096


class PhotographFiles(Dataset):
    """Images and grades, read from disk on each access."""

    def __init__(self, photographs: Sequence[Photograph], size: int) -> None:
        self.photographs = photographs
        self.size = size

    def __len__(self) -> int:
        return len(self.photographs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        photograph = self.photographs[index]
        return load_image(photograph.path, self.size), torch.tensor(photograph.grade)


Images = PhotographFiles | TensorDataset


class FundusData(L.LightningDataModule):
    """Fundus photographs with grades from 0 to 4.

    Args:
        path: A folder in DeepDRiD's layout or Kaggle's, or its labels file. Without one, the images are synthetic.
        batch_size: The expected size of a batch. By default a quarter of the training images: at most 256, or 4,096
            with a frozen backbone.
        test_fraction: The share of patients, or else images, to test on. Unused if the table has a `split` column.
        validation_fraction: The share of the training split to hold out for tuning.
        split_key: Any text. Another key gives another split.
        num_workers: Processes that read images while fine-tuning.
        synthetic_size: The number of synthetic training images.
    """

    training_features: torch.Tensor

    def __init__(
        self,
        path: str | None = None,
        batch_size: int | None = None,
        test_fraction: float = 0.2,
        validation_fraction: float = 0.0,
        split_key: str = "retinopathy",
        num_workers: int = 0,
        synthetic_size: int = 3000,
    ) -> None:
        super().__init__()
        require(path != "", "data.path", path, "a folder or a labels file")
        require(batch_size is None or batch_size >= 1, "data.batch_size", batch_size, "at least 1")
        require(0 <= test_fraction < 1, "data.test_fraction", test_fraction, "at least 0 and below 1")
        require(0 <= validation_fraction < 1, "data.validation_fraction", validation_fraction, "at least 0 and below 1")
        require(num_workers >= 0, "data.num_workers", num_workers, "at least 0")
        require(1 <= synthetic_size <= 100_000, "data.synthetic_size", synthetic_size, "from 1 to 100,000")
        self.synthetic = path is None
        self.batch_size = batch_size
        self.validation_fraction = validation_fraction
        self.num_workers = num_workers
        self.synthetic_size = synthetic_size
        # Read now, so that a bad row is reported before a backbone is downloaded.
        self.photographs: dict[str, list[Photograph]] = {}
        if path is not None:
            photographs = read_labels(Path(path).expanduser())
            self.photographs = split_photographs(photographs, test_fraction, validation_fraction, split_key)
            if "training" not in self.photographs:
                raise RecipeError(
                    f"No image in {path} is left to train on. Check `split`, or hold out smaller fractions."
                )
        self.datasets: dict[str, Images] = {}

    def setup(self, stage: str) -> None:
        """Pass each image through the backbone once. That also finds an unreadable one before any ε is spent."""
        if self.datasets:
            return
        assert self.trainer is not None
        model = cast("RetinopathyClassifier", self.trainer.lightning_module)
        images = self._images(model.image_size)
        with model.embedding_on(self.trainer.strategy.root_device):
            # Features are as private as the photographs, so they stay in memory and are never cached on disk.
            features = {split: _embed_all(dataset, model.embed, split) for split, dataset in images.items()}
        self.training_features = features["training"].tensors[0]
        self.datasets = images if model.finetune else dict(features)
        if self.batch_size is None:
            largest = MAX_IMAGE_BATCH if model.finetune else MAX_FEATURE_BATCH
            self.batch_size = min(math.ceil(len(self.training_features) / 4), largest)

    def train_dataloader(self) -> DataLoader:
        return self._loader("training")

    def val_dataloader(self) -> list[DataLoader]:
        return [self._loader("validation")] if "validation" in self.datasets else []

    def test_dataloader(self) -> list[DataLoader]:
        return [self._loader("test")] if "test" in self.datasets else []

    def _images(self, size: int) -> dict[str, Images]:
        if not self.synthetic:
            return {split: PhotographFiles(photographs, size) for split, photographs in self.photographs.items()}
        held_out = int(self.validation_fraction * self.synthetic_size)
        counts = {"training": self.synthetic_size - held_out, "validation": held_out, "test": SYNTHETIC_TEST_SIZE}
        return {split: synthetic_photographs(count, size, seed=split) for split, count in counts.items() if count}

    def _loader(self, split: str) -> DataLoader:
        dataset, training = self.datasets[split], split == "training"
        return DataLoader(
            dataset,
            batch_size=self.batch_size if training else EVALUATION_BATCH,
            shuffle=training,
            num_workers=self.num_workers if isinstance(dataset, PhotographFiles) else 0,
        )


def _embed_all(dataset: Images, embed: Callable[[torch.Tensor], torch.Tensor], split: str) -> TensorDataset:
    """Hold one batch of images at a time. Pillow releases the GIL, so threads decode large files in parallel."""
    batches = []
    progress = tqdm(desc=f"Reading {split} images", total=len(dataset), unit="", mininterval=1, delay=2)
    with progress, ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        for start in range(0, len(dataset), EVALUATION_BATCH):
            indices = range(len(dataset))[start : start + EVALUATION_BATCH]
            images, grades = default_collate(list(pool.map(dataset.__getitem__, indices)))
            batches.append((embed(images).cpu(), grades))
            progress.update(len(indices))
    return TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
