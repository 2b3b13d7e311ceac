"""Reads photographs that are sorted into one folder for each grade."""

import logging
import re
from pathlib import Path

from lightning_dp.data.ids import UnitCase

from ..errors import RecipeError
from .images import IMAGE_SUFFIXES
from .photographs import REFERABLE_GRADE, SPLITS, Photograph, patients_in_names

log = logging.getLogger(__name__)

GRADE_NAMES = {
    **dict.fromkeys(("no", "none", "normal", "healthy", "nonreferable", "notreferable"), 0),
    "mild": 1,
    "moderate": 2,
    "referable": REFERABLE_GRADE,
    "severe": 3,
    **dict.fromkeys(("proliferative", "proliferate", "pdr"), 4),
}
NUMBERED = re.compile(r"(?:grade|class|level)?[\W_]*0*([0-4])(?:[\W_]\D*)?", re.IGNORECASE)
OTHER_IMAGE_SUFFIXES = (".avif", ".bmp", ".dcm", ".gif", ".heic", ".jfif", ".jp2", ".ppm", ".tif", ".tiff", ".webp")
SYSTEM_FILES = ("__macosx", "desktop.ini", "thumbs.db")


def read_class_folders(root: Path, case: UnitCase) -> list[Photograph]:
    """Read ROOT/GRADE/…, or ROOT/SPLIT/GRADE/…."""
    folders = _subfolders(root)
    if all(folder.name.casefold() in SPLITS for folder in folders):
        classes = [(SPLITS.get(parent.name.casefold()), child) for parent in folders for child in _subfolders(parent)]
    else:
        classes = [(None, folder) for folder in folders]
    grades = {folder: _grade(folder) for _, folder in classes}
    if set(grades.values()) == {0, 1}:
        raise RecipeError(
            f"{root} has folders for grades 0 and 1 only, and neither is referable. If they mean no and yes, "
            "name them non_referable and referable."
        )

    images = [(file, grades[folder], split) for split, folder in classes for file in images_under(folder)]
    patients = patients_in_names(root, [file for file, _, _ in images], case)
    photographs = [
        Photograph(file, grade, patient, split) for (file, grade, split), patient in zip(images, patients, strict=True)
    ]
    first_names: dict[Path, object] = {}
    for photograph in photographs:
        if (
            first := first_names.setdefault(Path(str(photograph.image)).resolve(), photograph.image)
        ) != photograph.image:
            raise RecipeError(f"{photograph.image} and {first} are links to one file. Remove one of them.")
    if not photographs:
        raise RecipeError(f"The class folders of {root} hold no PNG or JPEG image.")
    return photographs


def images_under(folder: Path) -> list[Path]:
    """Every image at any depth, in order of name. One that cannot be read is refused, never passed over."""
    images, others = [], []
    for entry in _entries(folder):
        if entry.is_dir():
            images += images_under(entry)
        elif entry.suffix.casefold() in IMAGE_SUFFIXES:
            images.append(entry)
        elif entry.suffix.casefold() in OTHER_IMAGE_SUFFIXES:
            raise RecipeError(f"{entry} is not a PNG or JPEG image. Convert it, or move it away.")
        else:
            others.append(entry)
    if others:
        more = f" and {len(others) - 1:,} more" if others[1:] else ""
        log.warning(f"Not named as a PNG or JPEG image, so not read: {others[0]}{more}.")
    return images


def _entries(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name.casefold() not in SYSTEM_FILES]


def _subfolders(folder: Path) -> list[Path]:
    entries = _entries(folder)
    if loose := next((entry for entry in entries if entry.suffix.casefold() in IMAGE_SUFFIXES), None):
        raise RecipeError(
            f"{loose} has no grade. Move it into a folder named for its grade, from 0 to 4, "
            "or point `data.path` at a labels file."
        )
    if not (folders := [entry for entry in entries if entry.is_dir()]):
        raise RecipeError(f"{folder} holds no class folders, labels file or .npz file.")
    return folders


def _grade(folder: Path) -> int:
    if numbered := NUMBERED.fullmatch(folder.name):
        return int(numbered[1])
    words = [word for word in re.findall(r"[a-z]+", folder.name.casefold()) if word not in ("dr", "npdr")]
    if (name := "".join(words)) not in GRADE_NAMES:
        raise RecipeError(
            f"The folder {folder} is not named for a grade: 0 to 4, or No_DR, Mild, Moderate, Severe or Proliferative. "
            "If the grades are in a labels file, point `data.path` at it."
        )
    return GRADE_NAMES[name]
