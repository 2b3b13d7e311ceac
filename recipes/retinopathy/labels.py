"""Reads a labels table, in DeepDRiD's layout or Kaggle's, into one record for each photograph."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import RecipeError
from ..tables import Row, read_table

LABEL_FILES = ("labels.csv", "train.csv")
EYES = ("left_eye_DR_Level", "right_eye_DR_Level")
DEEPDRID = ("image_path", *EYES)
KAGGLE = ("id_code", "diagnosis")
KAGGLE_IMAGES = "train_images"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
GRADES = range(5)
BLANK = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
SPLITS = {
    "training": "training",
    "train": "training",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "test": "test",
    "testing": "test",
}

# The image files of a folder, under each name that a table may call them by.
Listing = dict[str, list[Path]]


@dataclass(frozen=True, slots=True)
class Photograph:
    path: Path
    grade: int
    group: str  # the patient if the table names one, or else the image; a hashed split keeps a group together
    split: str | None


def read_labels(path: Path) -> list[Photograph]:
    """Read the table at `path`, or the one in that folder. Images are found relative to the table."""
    table = _find_table(path)
    listing = functools.cache(_list_images)
    photographs = []
    first_lines: dict[str, int] = {}
    for row in read_table(table, [DEEPDRID, KAGGLE], optional=["image_id", "patient_id", "split"]):
        image = _image(row, listing)
        for identity in filter(None, (str(image.resolve()), row.cells.get("image_id"))):
            if (first := first_lines.setdefault(identity, row.line)) != row.line:
                raise row.error(
                    f"{identity} is a duplicate of line {first}. Remove one of the rows: "
                    "an image listed twice has twice the influence that ε allows for."
                )
        photographs.append(Photograph(image, _grade(row), _group(row, image), _split(row)))
    if not photographs:
        raise RecipeError(f"{table} has a header, but no rows.")
    return photographs


def _find_table(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise RecipeError(f"`data.path` must be a folder or a labels file, but {path} is neither.")
    tables = sorted(file for file in path.iterdir() if file.name.casefold() in LABEL_FILES)
    if len(tables) != 1:
        found = " and ".join(file.name for file in tables) or f"no {' or '.join(LABEL_FILES)}"
        raise RecipeError(f"{path} holds {found}. Point `data.path` at the labels file to use.")
    return tables[0]


def _list_images(folder: Path) -> Listing:
    listing = defaultdict(list)
    for file in sorted(folder.glob("*")):
        if file.suffix.casefold() in IMAGE_SUFFIXES:
            listing[file.name.casefold()].append(file)
            listing[file.stem.casefold()].append(file)
    return listing


def _image(row: Row, listing: Callable[[Path], Listing]) -> Path:
    column, folder = ("id_code", KAGGLE_IMAGES) if "id_code" in row.cells else ("image_path", "")
    if not (cell := row.cells[column]):
        raise row.error(f"`{column}` is empty.")
    wanted = row.path.parent / folder / cell.replace("\\", "/")
    files = listing(wanted.parent)
    matches = files.get(wanted.name.casefold(), [])
    matches = [file for file in matches if wanted.name in (file.name, file.stem)] or matches
    if len(matches) > 1:
        raise row.error(f"{cell!r} could be {' or '.join(map(str, matches))}. Write the file's full name.")
    if not matches:
        raise row.error(f"there is no PNG or JPEG image {wanted.name!r} in {wanted.parent}.{_damage(cell, files)}")
    return matches[0]


def _damage(cell: str, files: Listing) -> str:
    """Spreadsheets take ids for numbers. Say so, but do not guess which photograph was meant."""
    advice = "Import the column as text."
    if re.fullmatch(r"\d+([.,]\d+)?E[+-]\d+", cell, re.IGNORECASE):
        return f" A spreadsheet seems to have rewritten the id as a number. {advice}"
    for name, (file, *_) in files.items():
        if _plain_id(name) == _plain_id(cell):
            return f" There is {file.name}: the id seems to have lost or gained zeros as a number. {advice}"
    return ""


def _grade(row: Row) -> int:
    columns = ["diagnosis"] if "diagnosis" in row.cells else [e for e in EYES if row.cells[e].casefold() not in BLANK]
    if len(columns) != 1:
        raise row.error(
            f"one of `{EYES[0]}` and `{EYES[1]}` must be filled, but {'both are' if columns else 'neither is'}."
        )
    cell = row.cells[columns[0]]
    with contextlib.suppress(ValueError):
        if (grade := float(cell.replace(",", "."))) in GRADES:
            return int(grade)
    raise row.error(f"`{columns[0]}` must be a grade from 0 to 4, but is {cell!r}.")


def _group(row: Row, image: Path) -> str:
    patient = row.cells.get("patient_id")
    if patient is not None and patient.casefold() in BLANK:
        raise row.error(f"`patient_id` is missing ({patient!r}). Fill it in, so that the patient stays in one split.")
    return _plain_id(patient or image.stem)


def _split(row: Row) -> str | None:
    if (cell := row.cells.get("split")) is None:
        return None
    if cell.casefold() not in SPLITS:
        raise row.error(f"`split` must be training, validation or test, but is {cell!r}.")
    return SPLITS[cell.casefold()]


def _plain_id(cell: str) -> str:
    """One spelling for 7, 007, 7.0 and 7,00, and for any letter case."""
    whole = re.fullmatch(r"(\d+)([.,]0{0,2}|\.0+)?", cell)
    return whole[1].lstrip("0") or "0" if whole else cell.casefold()
