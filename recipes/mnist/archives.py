"""Reads images and labels from an .npz, under the names that Keras and MedMNIST give them."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import RecipeError

MAX_BYTES = 4_000_000_000
MAX_IMAGES = 1_000_000
MAX_PIXEL_VALUE = 1e30  # leaves room for sums in float32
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
    arrays, splits = _read_arrays(path), {}
    for split, pairs in NAMES.items():
        if (name := _the_one(path, arrays, list(pairs))) is None:
            continue
        if pairs[name] not in arrays:
            raise RecipeError(f"{path} has `{name}` but no `{pairs[name]}` with its labels.")
        images = as_images(arrays[name], f"`{name}` in {path}")
        splits[split] = Digits(
            images, as_labels(arrays[pairs[name]], len(images), classes, f"`{pairs[name]}` in {path}")
        )
    if "training" not in splits:
        raise RecipeError(f"{path} must hold `x_train` and `y_train`, but has {_listed(arrays)}.")
    return splits


def read_unlabelled(path: Path) -> tuple[str, np.ndarray]:
    """The name and content of the array to predict on: the only one, or else the test images, or else the others."""
    arrays = _read_arrays(path)
    name = _the_one(path, arrays, list(NAMES["test"])) or _the_one(path, arrays, list(NAMES["training"]))
    if name is None and len(arrays) != 1:
        raise RecipeError(f"{path} must hold one array, or one named `x_test` or `x`, but has {_listed(arrays)}.")
    name = name or next(iter(arrays))
    return name, as_images(arrays[name], f"`{name}` in {path}")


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


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name.lower(): np.asarray(file[name]) for name in file.files}
            if len(arrays) < len(file.files):
                raise ValueError("two of its arrays have the same name, but for letter case")
    except Exception as error:  # zip, zlib and numpy's header parser each have errors of their own
        raise RecipeError(f"Cannot read {path} as an .npz: {error}") from error
    return arrays


def _the_one(path: Path, arrays: dict[str, np.ndarray], names: list[str]) -> str | None:
    found = [name for name in names if name in arrays]
    if len(found) > 1:
        raise RecipeError(f"{path} has both `{found[0]}` and `{found[1]}`. Keep one of them.")
    return found[0] if found else None


def _require_numbers(array: np.ndarray, source: str) -> None:
    if array.dtype.kind not in "biuf":
        raise RecipeError(f"{source} must hold real numbers, but has dtype {array.dtype}.")


def _listed(arrays: dict[str, np.ndarray]) -> str:
    return ", ".join(f"`{name}`" for name in arrays) or "no arrays"
