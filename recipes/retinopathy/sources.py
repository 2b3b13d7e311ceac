"""Finds out which layout a path has, and reads it."""

from pathlib import Path

from lightning_dp.tables import UnitCase

from ..errors import RecipeError
from ..folders import find_one
from ..npz import ArchivedImage, is_npz, open_archive
from ..splits import SPLITS
from .folders import read_class_folders
from .images import list_images
from .labels import read_labels
from .photographs import GRADES, Photograph

LABEL_FILES = ("labels.csv", "train.csv", "trainlabels.csv")
MAX_NPZ_BYTES = 50_000_000_000


def read_photographs(path: Path, unit: str | None = None, case: UnitCase = None) -> list[Photograph]:
    """`path` is a labels file, an .npz file, a folder that holds one of those, or a folder of class folders."""
    case = case or ("ignore" if unit == "row" else None)  # Patients then only steer the split.
    if path.is_dir():
        file = find_one(path, "labels file", lambda entry: entry.name.casefold() in LABEL_FILES)
        file = file or find_one(path, ".npz file", is_npz)
        if not file and unit not in (None, "patient", "row"):
            raise RecipeError(f"`data.unit` must be patient or row, since {path} has no table, but is {unit!r}.")
        if not file:
            return read_class_folders(path, case)
        path = file
    if not path.is_file():
        raise RecipeError(f"`data.path` must be a folder, a labels file or an .npz file, but {path} is none of them.")
    return _read_medmnist(path) if is_npz(path) else read_labels(path, unit, case)


def find_images(path: Path) -> dict[str, Path | ArchivedImage]:
    """The ungraded images at `path`, in order, under the names to show for them."""
    images: dict[str, Path | ArchivedImage]
    if path.is_dir():
        images = {file.relative_to(path).as_posix(): file for file in list_images(path)}
    elif is_npz(path):
        with open_archive(path, MAX_NPZ_BYTES) as archive:
            arrays = [archive.images(name) for name in archive.names if name.endswith("images")]
        images = {str(image): image for array in arrays for image in array}
    else:
        images = {path.name: path}
    if not images:
        raise RecipeError(f"{path} holds no image. Give a PNG or JPEG file, a folder of them, or a MedMNIST .npz file.")
    return images


def _read_medmnist(path: Path) -> list[Photograph]:
    photographs = []
    with open_archive(path, MAX_NPZ_BYTES) as archive:
        parts = ["train", *(part for part in ("val", "test") if f"{part}_images" in archive.names)]
        for part in parts:
            grades, images = archive.numbers(f"{part}_labels"), archive.images(f"{part}_images")
            if len(grades) != len(images):
                raise ValueError(
                    f"`{part}_images` has {len(images):,} entries, but `{part}_labels` has {len(grades):,}"
                )
            for image, grade in zip(images, grades, strict=True):
                if grade not in GRADES:
                    raise ValueError(f"`{part}_labels[{image.index}]` must be a grade from 0 to 4, but is {grade}")
                photographs.append(Photograph(image, int(grade), None, SPLITS[part] if parts[1:] else None))
    return photographs
