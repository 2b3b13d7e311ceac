"""The data module: a folder of graded photographs, or synthetic ones."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch.utils.data import DataLoader, Dataset, StackDataset, TensorDataset

from lightning_dp import PrivacyUnits, is_private
from lightning_dp.tables import UnitCase

from ..base import RecipeData
from ..errors import RecipeError, require
from .features import ImageFiles, embed_all
from .partition import check_patients_stay_together, choose_unit, split_photographs
from .photographs import Photograph
from .sources import read_photographs
from .synthetic import EYES_PER_PATIENT, synthetic_photographs

if TYPE_CHECKING:
    from .model import RetinopathyClassifier

SYNTHETIC_TEST_SIZE = 500
EVALUATION_BATCH = 16
MAX_IMAGE_BATCH = {"row": 256, "patient": 128}
MAX_FEATURE_BATCH = 4096


class GradedImages(NamedTuple):
    """One split. Its patients are numbered from 0, in order of first appearance."""

    images: ImageFiles | torch.Tensor
    grades: torch.Tensor
    patients: torch.Tensor


class FundusData(RecipeData):
    """Fundus photographs with grades from 0 to 4.

    Args:
        path: A labels file, a MedMNIST .npz file, a folder that holds either, or a folder of class folders. Without
            one, the images are synthetic.
        unit: What ε protects: `patient`, the column that holds the patients, or `row`, which is one image. By default
            the patient if the data names one.
        batch_size: The expected number of units in each process's batch. By default it follows `steps_per_epoch`.
        steps_per_epoch: A batch is this part of the units: at most 4,096, or 256 images or 128 patients if the
            backbone is trained. By default 1 for a private head on a frozen backbone, and otherwise 4.
        test_fraction: The share of patients, or else images, to test on. Unused if the data has its own split.
        validation_fraction: The share of the training split to hold out for tuning.
        split_key: Any text. Another key gives another split.
        num_workers: Processes that read images while fine-tuning.
        synthetic_size: The number of synthetic training images.
        unit_case: `ignore` or `keep`, where two patients' ids differ only in letter case.
    """

    max_synthetic_size = 100_000
    #: One vector for each training unit. As private as the photographs, so never written to disk.
    unit_features: torch.Tensor

    def __init__(
        self,
        path: str | None = None,
        unit: str | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        test_fraction: float = 0.2,
        validation_fraction: float = 0.0,
        split_key: str = "retinopathy",
        num_workers: int = 0,
        synthetic_size: int = 3000,
        unit_case: UnitCase = None,
    ) -> None:
        super().__init__(path, batch_size, test_fraction, validation_fraction, synthetic_size)
        require(path is not None or unit in (None, "patient", "row"), "data.unit", unit, "patient or row")
        require(steps_per_epoch is None or steps_per_epoch >= 1, "data.steps_per_epoch", steps_per_epoch, "at least 1")
        require(num_workers >= 0, "data.num_workers", num_workers, "at least 0")
        self.unit: str = unit or "patient"
        self.steps_per_epoch = steps_per_epoch
        self.num_workers = num_workers
        # Read now, so that a bad row is reported before a backbone is downloaded.
        self.photographs: dict[str, list[Photograph]] = {}
        if self.path is not None:
            photographs = read_photographs(self.path, unit, unit_case)
            self.unit = choose_unit(photographs, unit)
            self.photographs = split_photographs(photographs, test_fraction, validation_fraction, split_key)
            if "training" not in self.photographs:
                raise RecipeError(f"No image in {path} is left to train on. Check `split`, or hold out less.")
            check_patients_stay_together(self.photographs, self.unit)
        self.datasets: dict[str, Dataset] = {}

    def setup(self, stage: str) -> None:
        """Pass each image through the backbone once. That also finds an unreadable one before any ε is spent."""
        if self.datasets:
            return
        model = cast("RetinopathyClassifier", self.trainer.lightning_module)
        for name, (images, grades, patients) in self._splits(model.image_size).items():
            with model.embedding_on(self.trainer.strategy.root_device):
                features = embed_all(images, model.embed, f"Reading {name} images", not self.trainer.is_global_zero)
            rows = _with_grades(images if model.finetune else features, grades)
            is_protected = name == "training" or (name == "validation" and model.validates_privately)
            by_patient = self.unit == "patient" and is_protected
            self.datasets[name] = PrivacyUnits(rows, patients, name="patient") if by_patient else rows
            if name == "training":
                self.unit_features = _mean_by(patients, features) if by_patient else features

    def _default_batch_size(self) -> int:
        finetune = cast("RetinopathyClassifier", self.trainer.lightning_module).finetune
        largest = MAX_IMAGE_BATCH[self.unit] if finetune else MAX_FEATURE_BATCH
        # On a few hundred patients, sampling would add more noise than it saves.
        steps = self.steps_per_epoch or (1 if is_private(self.trainer) and not finetune else 4)
        return math.ceil(min(len(self.unit_features) / steps, largest) / self.trainer.world_size)

    def train_dataloader(self) -> DataLoader:
        return self._loader("training")

    def evaluation_loaders(self, split: str) -> list[DataLoader]:
        return [self._loader(split)] if split in self.datasets else []

    def _splits(self, size: int) -> dict[str, GradedImages]:
        if not self.synthetic:
            return {name: _real_split(photographs, size) for name, photographs in self.photographs.items()}
        held_out = int(self.fractions["validation"] * self.synthetic_size)
        counts = {"training": self.synthetic_size - held_out, "validation": held_out, "test": SYNTHETIC_TEST_SIZE}
        return {name: _synthetic_split(count, size, name) for name, count in counts.items() if count}

    def _loader(self, split: str) -> DataLoader:
        training = split == "training"
        # Workers would share one position in an unpacked .npz file, and have nothing to do for tensors.
        from_files = not self.synthetic and isinstance(self.photographs[split][0].image, Path)
        return DataLoader(
            self.datasets[split],
            batch_size=(self.batch_size or self._default_batch_size()) if training else EVALUATION_BATCH,
            shuffle=training,
            num_workers=self.num_workers if from_files and self.trainer.lightning_module.finetune else 0,
        )


def _real_split(photographs: list[Photograph], size: int) -> GradedImages:
    numbers: dict[str | None, int] = {}
    return GradedImages(
        ImageFiles([photograph.image for photograph in photographs], size),
        torch.tensor([photograph.grade for photograph in photographs]),
        torch.tensor([numbers.setdefault(photograph.patient, len(numbers)) for photograph in photographs]),
    )


def _synthetic_split(count: int, size: int, seed: str) -> GradedImages:
    images, grades = synthetic_photographs(count, size, seed).tensors
    return GradedImages(images, grades, torch.arange(count) // EYES_PER_PATIENT)


def _with_grades(inputs: ImageFiles | torch.Tensor, grades: torch.Tensor) -> Dataset:
    if isinstance(inputs, torch.Tensor):
        return TensorDataset(inputs, grades)  # A private step indexes this kind in one go.
    return StackDataset(inputs, cast(Dataset, grades))


def _mean_by(patients: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    counts = patients.bincount()
    return features.new_zeros(len(counts), features.shape[1]).index_add_(0, patients, features) / counts[:, None]
