"""Reads photographs that are sorted into one folder for each grade."""

import re
from pathlib import Path

from lightning_dp.tables import UnitCase

from ..errors import RecipeError
from ..folders import visible_entries
from ..splits import SPLITS
from .images import IMAGE_SUFFIXES, list_images
from .photographs import REFERABLE_GRADE, Photograph, patients_in_names

GRADE_NAMES = {
    **dict.fromkeys(("no", "none", "normal", "healthy", "nonreferable", "notreferable"), 0),
    "mild": 1,
    "moderate": 2,
    "referable": REFERABLE_GRADE,
    "severe": 3,
    **dict.fromkeys(("proliferative", "proliferate", "pdr"), 4),
}
NUMBERED = re.compile(r"(?:grade|class|level)?[\W_]*0*([0-4])(?:[\W_]\D*)?", re.IGNORECASE)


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

    images = [(file, grades[folder], split) for split, folder in classes for file in list_images(folder)]
    files = [file for file, _, _ in images]
    patients = patients_in_names(root, files, case)
    first_links: dict[Path, Path] = {}
    for file in files:
        if (first := first_links.setdefault(file.resolve(), file)) != file:
            raise RecipeError(f"{file} and {first} are links to one file. Remove one of them.")
    if not files:
        raise RecipeError(f"The class folders of {root} hold no PNG or JPEG image.")
    return [Photograph(file, grade, who, split) for (file, grade, split), who in zip(images, patients, strict=True)]


def _subfolders(folder: Path) -> list[Path]:
    entries = visible_entries(folder)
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
