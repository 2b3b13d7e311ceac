"""Reads a labels table, in the layout of DeepDRiD, APTOS or EyePACS, into one record for each photograph."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from lightning_dp.tables import (
    Table,
    TableRow,
    UnitCase,
    column_key,
    find_unit_columns,
    plain_id,
    read_table,
    refuse_unnamed_unit,
)

from ..errors import RecipeError
from ..splits import SPLITS
from .images import IMAGE_SUFFIXES
from .photographs import GRADES, Photograph, patients_in_names, read_patients

MAX_BYTES = 200_000_000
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
LAYOUTS = (DEEPDRID, APTOS, EYEPACS)
# In a table of grades, a user or a client is as likely to be the grader or the clinic.
PATIENT_WORDS = ("patient", "subject", "participant", "person")
BLANK = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}

# The image files of a folder, under each name that a table may call them by.
ImageIndex = dict[str, list[Path]]


def read_labels(path: Path, unit: str | None, case: UnitCase) -> list[Photograph]:
    """`unit` is the option `data.unit`."""
    # A byte that is not UTF-8 becomes a visible escape: harmless in a remark, and quoted if it spoils an image's name.
    table = read_table(path, LAYOUTS, MAX_BYTES, errors="backslashreplace")
    layout = next((layout for layout in LAYOUTS if all(name in table for name in layout)), None)
    if layout is None:
        raise RecipeError(f"{path} has the columns of neither DeepDRiD, APTOS nor EyePACS.")
    if not len(table):
        raise RecipeError(f"{path} has a header, but no rows.")
    rows = list(table.rows([*layout, "image_id", "split"]))
    images = _images(path.parent, rows)
    column = _patient_column(table, unit)
    patients = read_patients(table.column(column), case) if column else patients_in_names(path, images, case)
    if unit is None and not any(patients):
        refuse_unnamed_unit(table, known=[*map(column_key, layout), "split"], ids=find_unit_columns(table))
    return [
        Photograph(image, _grade(row), patient, _split(row))
        for row, image, patient in zip(rows, images, patients, strict=True)
    ]


def _patient_column(table: Table, unit: str | None) -> str | None:
    if unit is None or unit in ("patient", "row"):
        return next((key for key, word in find_unit_columns(table).items() if word in PATIENT_WORDS), None)
    if unit not in table:
        raise RecipeError(f"`data.unit` must be patient, row or a column of {table.source}, but is {unit!r}.")
    return unit


def _images(root: Path, rows: list[TableRow]) -> list[Path]:
    listing = functools.cache(_index_images)
    images = []
    first_places: dict[str, str] = {}
    for row in rows:
        images.append(image := _image(root, row, listing))
        for identity in filter(None, (str(image.resolve()), row.cells.get("image_id"))):
            if (first := first_places.setdefault(identity, row.place)) != row.place:
                raise row.error(
                    f"{identity} is a duplicate of {first}. Remove one of the rows: "
                    "an image listed twice has twice the influence that ε allows for."
                )
    return images


def _index_images(folder: Path) -> ImageIndex:
    listing = defaultdict(list)
    for file in sorted(folder.glob("*")):
        if file.suffix.casefold() in IMAGE_SUFFIXES:
            listing[file.name.casefold()].append(file)
            listing[file.stem.casefold()].append(file)
    return listing


def _image(root: Path, row: TableRow, listing: Callable[[Path], ImageIndex]) -> Path:
    column = next(name for name in IMAGE_FOLDERS if name in row.cells)
    if not (cell := row.cells[column]):
        raise row.error(f"`{column}` is empty.")
    places = [root / folder / cell.replace("\\", "/") for folder in IMAGE_FOLDERS[column]]
    # The first folder that has this image. Failing that, the message names the first that has any.
    wanted = max(places, key=lambda at: (at.name.casefold() in listing(at.parent), bool(listing(at.parent))))
    files = listing(wanted.parent)
    matches = files.get(wanted.name.casefold(), [])
    matches = [file for file in matches if wanted.name in (file.name, file.stem)] or matches
    if len(matches) > 1:
        raise row.error(f"{cell!r} could be {' or '.join(map(str, matches))}. Write the file's full name.")
    if not matches:
        raise row.error(
            f"there is no PNG or JPEG image {wanted.name!r} in {wanted.parent}.{_spreadsheet_hint(cell, files)}"
        )
    return matches[0]


def _spreadsheet_hint(cell: str, files: ImageIndex) -> str:
    """Spreadsheets take ids for numbers. Say so, but do not guess which photograph was meant."""
    advice = "Import the column as text."
    if re.fullmatch(r"\d+([.,]\d+)?E[+-]\d+", cell, re.IGNORECASE):
        return f" A spreadsheet seems to have rewritten the id as a number. {advice}"
    for name, (file, *_) in files.items():
        if plain_id(name) == plain_id(cell.casefold()):
            return f" There is {file.name}: the id seems to have lost or gained zeros as a number. {advice}"
    return ""


def _grade(row: TableRow) -> int:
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


def _split(row: TableRow) -> str | None:
    if (cell := row.cells.get("split")) is None:
        return None
    if cell.casefold() not in SPLITS:
        raise row.error(f"`split` must be training, validation or test, but is {cell!r}.")
    return SPLITS[cell.casefold()]
