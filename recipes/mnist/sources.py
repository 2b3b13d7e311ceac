"""Finds the training data at `data.path`: an .npz, its folder, or a folder in torchvision's layout."""

from pathlib import Path

from torchvision import datasets

from ..errors import RecipeError
from .archives import Digits, as_images, as_labels, read_splits

TORCHVISION = ("MNIST", "FashionMNIST", "KMNIST")


def download_mnist(root: Path) -> None:
    try:
        datasets.MNIST(root, download=True)
    except (OSError, RuntimeError) as error:
        raise RecipeError(f"torchvision could not download MNIST into {root}: {error}") from error


def read_digits(path: Path, classes: int) -> dict[str, Digits]:
    source = _find(path)
    return _read_torchvision(source, classes) if source.is_dir() else read_splits(source, classes)


def _find(path: Path) -> Path:
    """An .npz, or a folder such as ROOT/MNIST."""
    if path.is_file():
        return path
    folder = path.absolute()
    for named in (folder, folder.parent) if folder.name == "raw" else (folder,):
        if named.name in TORCHVISION and (named / "raw").is_dir():
            return named
    entries = sorted(entry for entry in folder.glob("*") if not entry.name.startswith("."))
    found = [
        entry for entry in entries if (entry.name in TORCHVISION if entry.is_dir() else entry.suffix.lower() == ".npz")
    ]
    if len(found) > 1:
        raise RecipeError(f"{path} holds {' and '.join(entry.name for entry in found)}. Give one as `data.path`.")
    if not found:
        problem = "holds neither an .npz nor torchvision's MNIST/raw" if path.exists() else "does not exist"
        raise RecipeError(f"`data.path` {path} {problem}. To fetch MNIST into it, add --data.download true.")
    return found[0]


def _read_torchvision(folder: Path, classes: int) -> dict[str, Digits]:
    splits = {}
    for split in ("training", "test"):
        try:
            dataset = getattr(datasets, folder.name)(folder.parent, train=split == "training")
        except Exception as error:  # its reader checks a header with `assert`
            raise RecipeError(
                f"torchvision cannot read the {split} split in {folder / 'raw'}, which must hold the four unpacked "
                f"idx files, such as train-images-idx3-ubyte: {error!r}"
            ) from error
        source = f"the {split} split in {folder}"
        images = as_images(dataset.data.numpy(), source)
        splits[split] = Digits(images, as_labels(dataset.targets.numpy(), len(images), classes, source))
    return splits
