"""Reads images and labels from an .npz, under the names that Keras and MedMNIST give them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import RecipeError
from ..npz import Archive, open_archive

MAX_BYTES = 4_000_000_000
MAX_IMAGES = 1_000_000
MAX_PIXEL_VALUE = 1e30  # This leaves room for sums in float32.
# For each split, the names of its images and of their labels.
NAMES = {
    "training": {"x_train": "y_train", "train_images": "train_labels", "x": "y", "images": "labels"},
    "validation": {"x_val": "y_val", "x_valid": "y_valid", "val_images": "val_labels"},
    "test": {"x_test": "y_test", "test_images": "test_labels"},
}


@dataclass(frozen=True)
class Digits:
    """Images of shape (n, height, width, channels), and one label for each."""

    images: np.ndarray
    labels: np.ndarray

    def where(self, chosen: np.ndarray) -> "Digits":
        return Digits(self.images[chosen], self.labels[chosen])


def read_splits(path: Path, classes: int) -> dict[str, Digits]:
    """The splits that the file has, which always include `training`."""
    splits = {}
    with open_archive(path, MAX_BYTES) as archive:
        for split, labels_of in NAMES.items():
            if name := _images_name(archive, split):
                images = as_images(archive.array(name), f"`{name}` in {path}")
                labels = as_labels(
                    archive.array(labels_of[name]), len(images), classes, f"`{labels_of[name]}` in {path}"
                )
                splits[split] = Digits(images, labels)
        if "training" not in splits:
            raise ValueError(f"it must hold `x_train` and `y_train`, but has {archive.listing()}")
    return splits


def read_unlabelled(path: Path) -> tuple[str, np.ndarray]:
    """The name and content of the array to predict on: the test images, or the training images, or the only one."""
    with open_archive(path, MAX_BYTES) as archive:
        name = _images_name(archive, "test") or _images_name(archive, "training")
        if name is None and len(archive.names) != 1:
            raise ValueError(f"it must hold one array, or one named `x_test` or `x`, but has {archive.listing()}")
        name = name or next(iter(archive.names))
        return name, as_images(archive.array(name), f"`{name}` in {path}")


def as_images(array: np.ndarray, source: str) -> np.ndarray:
    """A view with the channels last. Flat rows are taken to be square images."""
    _require_numbers(array, source)
    images = array
    if array.ndim == 2 and (side := math.isqrt(array.shape[1])) ** 2 == array.shape[1]:
        images = array.reshape(len(array), side, side)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4:
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or min(images.shape[1:3]) < 4:
        raise RecipeError(
            f"{source} has shape {array.shape}, but must be (images, height, width), with at least 4 pixels a side. "
            "It may have an axis of 1 or 3 channels, or hold square images as flat rows."
        )
    if not 1 <= len(images) <= MAX_IMAGES:
        raise RecipeError(f"{source} has {len(images):,} images, but must have from 1 to {MAX_IMAGES:,}.")
    extremes = np.stack([images.min(axis=(1, 2, 3)), images.max(axis=(1, 2, 3))]).astype(float)
    if not (usable := (np.abs(extremes) <= MAX_PIXEL_VALUE).all(axis=0)).all():
        raise RecipeError(f"Image {usable.argmin()} of {source} has a pixel that is NaN, infinite or beyond ±1e30.")
    return images


def as_labels(array: np.ndarray, count: int, classes: int, source: str) -> np.ndarray:
    """Class numbers, from a vector, a column or one-hot rows."""
    _require_numbers(array, source)
    if array.shape == (count, classes) and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        return array.argmax(axis=1)
    if array.shape not in ((count,), (count, 1)):
        raise RecipeError(
            f"{source} has shape {array.shape}, but must give each of the {count:,} images one label, "
            f"or a one-hot row of `model.classes` = {classes}."
        )
    labels = array.reshape(count)
    if not (known := np.isin(labels, np.arange(classes))).all():
        raise RecipeError(
            f"Label {known.argmin()} of {source} is {labels[known.argmin()]}, but must be a whole number from 0 to "
            f"{classes - 1}. For more classes, set `model.classes`."
        )
    return labels.astype(np.int64)


def _images_name(archive: Archive, split: str) -> str | None:
    found = [name for name in NAMES[split] if name in archive.names]
    if len(found) > 1:
        raise ValueError(f"it has both `{found[0]}` and `{found[1]}`. Keep one of them")
    return found[0] if found else None


def _require_numbers(array: np.ndarray, source: str) -> None:
    if array.dtype.kind not in "biuf":
        raise RecipeError(f"{source} must hold real numbers, but has dtype {array.dtype}.")
