"""The record that every layout is read into, and the names that say whose eye it shows."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_dp.data.ids import UnitCase, read_units
from lightning_dp.tables.cells import Column, as_arrow
from lightning_dp.tables.spellings import plain_id

from .archive import ArchivedImage

GRADES = range(5)
REFERABLE_GRADE = 2
SPLITS = {
    "training": "training",
    "train": "training",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "test": "test",
    "testing": "test",
}
# EyePACS' 10_left, copies of it such as 10_left-flipped, and DeepDRiD's 10_l1.
NAMES_A_PATIENT = re.compile(r"(\d+)_(?:left|right)[\W_].*|(.+)_(?:left|right|[lr]\d)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Photograph:
    image: Path | ArchivedImage
    grade: int
    patient: str | None
    split: str | None

    @property
    def group(self) -> str:
        """What a hashed split keeps together. In an array that is the pixels, as a position depends on the others."""
        if isinstance(self.image, Path):
            return (self.patient or plain_id(self.image.stem)).casefold()
        return hashlib.sha256(self.image.array.read(self.image.index).tobytes()).hexdigest()


def patients_in_names(source: Path, files: Sequence[Path], case: UnitCase) -> list[str | None]:
    """Whose eye each file shows, or None where its name does not say."""
    found = {file: match[1] or match[2] for file in files if (match := NAMES_A_PATIENT.fullmatch(file.stem))}
    column = _FileNames(str(source), "patient", as_arrow("patient", list(found.values())), files=list(found))
    patients = dict(zip(found, read_patients(column, case), strict=True))
    return [patients.get(file) for file in files]


def read_patients(column: Column, case: UnitCase) -> list[str]:
    units, ids = read_units(column, case)
    return ids.take(units).to_pylist()


@dataclass(frozen=True)
class _FileNames(Column):
    files: Sequence[Path] = ()

    def place(self, row: int) -> str:
        return self.files[row].name
