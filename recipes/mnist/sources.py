"""Finds the digits to train on, in an .npz or in torchvision's layout, and the pictures to predict on."""

from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import datasets

from ..errors import RecipeError
from ..folders import find_one
from ..npz import is_npz
from ..pictures import list_pictures, on_background, open_picture
from .archives import Digits, as_images, as_labels, read_splits

TORCHVISION = ("MNIST", "FashionMNIST", "KMNIST")
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
WORKING_SIDE = 224  # This is far more detail than the model uses.


def download_mnist(root: Path) -> None:
    try:
        datasets.MNIST(root, download=True)
    except (OSError, RuntimeError) as error:
        raise RecipeError(f"torchvision could not download MNIST into {root}: {error}") from error


def read_digits(path: Path, classes: int) -> dict[str, Digits]:
    source = _find(path)
    return _read_torchvision(source, classes) if source.is_dir() else read_splits(source, classes)


def find_pictures(path: Path) -> dict[str, Path]:
    """The image at `path`, or those under that folder, by the names to show for them."""
    if not path.is_dir():
        return {path.name: path}
    suffixes = [suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS]
    if not (files := list_pictures(path, suffixes)):
        raise RecipeError(f"{path} holds no image in any of these formats: {', '.join(FORMATS)}.")
    return {file.relative_to(path).as_posix(): file for file in files}


def read_picture(path: Path) -> np.ndarray:
    """Grey levels of shape (height, width, 1)."""
    with open_picture(path, FORMATS) as picture:
        image = on_background(picture, "grey").convert("F")  # On grey, both black and white ink show.
        image.thumbnail((WORKING_SIDE, WORKING_SIDE), Image.Resampling.BOX)
        if not np.isfinite(pixels := np.asarray(image)).all():
            raise ValueError("it has a pixel that is NaN or infinite")
    return pixels[..., None]


def _find(path: Path) -> Path:
    """An .npz, or a folder such as ROOT/MNIST."""
    if path.is_file():
        return path
    folder = path.absolute()
    for named in (folder, folder.parent) if folder.name == "raw" else (folder,):
        if named.name in TORCHVISION and (named / "raw").is_dir():
            return named
    if not path.is_dir() or not (found := find_one(path, "dataset", _is_dataset)):
        problem = "holds neither an .npz nor torchvision's MNIST/raw" if path.exists() else "does not exist"
        raise RecipeError(f"`data.path` {path} {problem}. To fetch MNIST into it, add --data.download true.")
    return found


def _is_dataset(entry: Path) -> bool:
    return is_npz(entry) or (entry.is_dir() and entry.name in TORCHVISION)


def _read_torchvision(folder: Path, classes: int) -> dict[str, Digits]:
    splits = {}
    for split in ("training", "test"):
        try:
            dataset = getattr(datasets, folder.name)(folder.parent, train=split == "training")
        except Exception as error:  # Its reader checks a header with `assert`.
            raise RecipeError(
                f"torchvision cannot read the {split} split in {folder / 'raw'}, which must hold the four unpacked "
                f"idx files, such as train-images-idx3-ubyte: {error!r}"
            ) from error
        source = f"the {split} split in {folder}"
        images = as_images(dataset.data.numpy(), source)
        splits[split] = Digits(images, as_labels(dataset.targets.numpy(), len(images), classes, source))
    return splits
