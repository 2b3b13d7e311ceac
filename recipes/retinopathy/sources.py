"""Finds out which layout a path has, and reads it."""

from pathlib import Path

from lightning_dp.data.ids import UnitCase

from ..errors import RecipeError
from .archive import ArchivedImage, open_archive
from .folders import images_under, read_class_folders
from .labels import read_labels
from .photographs import GRADES, SPLITS, Photograph

LABEL_FILES = ("labels.csv", "train.csv", "trainlabels.csv")


def read_photographs(path: Path, unit: str | None = None, case: UnitCase = None) -> list[Photograph]:
    """`path` is a labels file, an .npz file, a folder that holds one of those, or a folder of class folders."""
    case = case or ("ignore" if unit == "row" else None)  # Patients then only steer the split.
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        files = [file for file in entries if file.name.casefold() in LABEL_FILES] or list(filter(_is_npz, entries))
        if not files and unit not in (None, "patient", "row"):
            raise RecipeError(f"`data.unit` must be patient or row, since {path} has no table, but is {unit!r}.")
        if not files:
            return read_class_folders(path, case)
        if len(files) > 1:
            found = " and ".join(file.name for file in files)
            raise RecipeError(f"{path} holds {found}. Point `data.path` at the file to use.")
        path = files[0]
    if not path.is_file():
        raise RecipeError(f"`data.path` must be a folder, a labels file or an .npz file, but {path} is none of them.")
    return _read_medmnist(path) if _is_npz(path) else read_labels(path, unit, case)


def find_images(path: Path) -> dict[str, Path | ArchivedImage]:
    """The ungraded images at `path`, in order, under the names to show for them."""
    images: dict[str, Path | ArchivedImage]
    if path.is_dir():
        images = {file.relative_to(path).as_posix(): file for file in images_under(path)}
    elif _is_npz(path):
        with open_archive(path) as archive:
            arrays = [archive.images(name) for name in archive.names if name.endswith("images")]
        images = {str(image): image for array in arrays for image in array}
    else:
        images = {path.name: path}
    if not images:
        raise RecipeError(f"{path} holds no image. Give a PNG or JPEG file, a folder of them, or a MedMNIST .npz file.")
    return images


def _is_npz(file: Path) -> bool:
    return file.suffix.casefold() == ".npz"


def _read_medmnist(path: Path) -> list[Photograph]:
    photographs = []
    with open_archive(path) as archive:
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
