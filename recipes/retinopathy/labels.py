"""Reads a labels table, in the layout of DeepDRiD, APTOS or EyePACS, into one record for each photograph."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from lightning_dp.tables.records import Row

from ..errors import RecipeError
from ..tables import read_table
from .images import IMAGE_SUFFIXES
from .photographs import GRADES, SPLITS, Photograph, patient_in_name, plain_id

EYES = ("left_eye_DR_Level", "right_eye_DR_Level")
# The column that names the image, then the grade's.
DEEPDRID = ("image_path", *EYES)
APTOS = ("id_code", "diagnosis")
EYEPACS = ("image", "level")
# Where each layout's images are looked for, in this order, relative to the table.
IMAGE_FOLDERS = {
    "image_path": ("",),
    "id_code": ("train_images", "train", "images", ""),
    "image": ("train", "resized_train", "resized_train/resized_train", "train_images", "images", ""),
}
PATIENT_COLUMNS = ("patient_id", "patient", "subject_id")
BLANK = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}

# The image files of a folder, under each name that a table may call them by.
Listing = dict[str, list[Path]]


def read_labels(table: Path) -> list[Photograph]:
    listing = functools.cache(_list_images)
    photographs = []
    first_lines: dict[str, int] = {}
    for row in read_table(table, [DEEPDRID, APTOS, EYEPACS], optional=["image_id", *PATIENT_COLUMNS, "split"]):
        image = _image(row, listing)
        for identity in filter(None, (str(image.resolve()), row.cells.get("image_id"))):
            if (first := first_lines.setdefault(identity, row.line)) != row.line:
                raise row.error(
                    f"{identity} is a duplicate of line {first}. Remove one of the rows: "
                    "an image listed twice has twice the influence that ε allows for."
                )
        photographs.append(Photograph(image, _grade(row), _patient(row, image), _split(row)))
    if not photographs:
        raise RecipeError(f"{table} has a header, but no rows.")
    return photographs


def _list_images(folder: Path) -> Listing:
    listing = defaultdict(list)
    for file in sorted(folder.glob("*")):
        if file.suffix.casefold() in IMAGE_SUFFIXES:
            listing[file.name.casefold()].append(file)
            listing[file.stem.casefold()].append(file)
    return listing


def _image(row: Row, listing: Callable[[Path], Listing]) -> Path:
    column = next(name for name in IMAGE_FOLDERS if name in row.cells)
    if not (cell := row.cells[column]):
        raise row.error(f"`{column}` is empty.")
    places = [row.path.parent / folder / cell.replace("\\", "/") for folder in IMAGE_FOLDERS[column]]
    # The first folder that has this image. Failing that, the message names the first that has any.
    wanted = max(places, key=lambda at: (at.name.casefold() in listing(at.parent), bool(listing(at.parent))))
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
        if plain_id(name) == plain_id(cell):
            return f" There is {file.name}: the id seems to have lost or gained zeros as a number. {advice}"
    return ""


def _grade(row: Row) -> int:
    columns: list[str] = [name for name in ("diagnosis", "level") if name in row.cells]
    columns = columns or [eye for eye in EYES if row.cells[eye].casefold() not in BLANK]
    if len(columns) != 1:
        raise row.error(
            f"one of `{EYES[0]}` and `{EYES[1]}` must be filled, but {'both are' if columns else 'neither is'}."
        )
    cell = row.cells[columns[0]]
    with contextlib.suppress(ValueError):
        if (grade := float(cell.replace(",", "."))) in GRADES:
            return int(grade)
    raise row.error(f"`{columns[0]}` must be a grade from 0 to 4, but is {cell!r}.")


def _patient(row: Row, image: Path) -> str | None:
    if (column := next((name for name in PATIENT_COLUMNS if name in row.cells), None)) is None:
        return patient_in_name(image)
    if (cell := row.cells[column]).casefold() in BLANK:
        raise row.error(f"`{column}` is missing ({cell!r}). Fill it in, so that the patient is protected as a whole.")
    return plain_id(cell)


def _split(row: Row) -> str | None:
    if (cell := row.cells.get("split")) is None:
        return None
    if cell.casefold() not in SPLITS:
        raise row.error(f"`split` must be training, validation or test, but is {cell!r}.")
    return SPLITS[cell.casefold()]
