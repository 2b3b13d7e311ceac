"""The record that every layout is read into, and the names that say whose eye it shows."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_dp.tables import Column, UnitCase, plain_id, read_units

from ..npz import ArchivedImage

GRADES = range(5)
REFERABLE_GRADE = 2
# This matches EyePACS' 10_left, copies of it such as 10_left-flipped, and DeepDRiD's 10_l1.
NAMES_A_PATIENT = re.compile(r"(\d+)_(?:left|right)[\W_].*|(.+)_(?:left|right|[lr]\d)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Photograph:
    """A graded image, with its patient and its split where the data names them."""

    image: Path | ArchivedImage
    grade: int
    patient: str | None
    split: str | None

    @property
    def group(self) -> str:
        """What a hashed split keeps together. In an array that is the pixels, as a position depends on the others."""
        if isinstance(self.image, Path):
            return (self.patient or plain_id(self.image.stem)).casefold()
        return hashlib.sha256(self.image.read().tobytes()).hexdigest()


def patients_in_names(source: Path, files: Sequence[Path], case: UnitCase) -> list[str | None]:
    """Whose eye each file shows, or None where its name does not say."""
    found = {file: match[1] or match[2] for file in files if (match := NAMES_A_PATIENT.fullmatch(file.stem))}
    names = [file.name for file in found]
    column = Column.of(str(source), "patient", list(found.values()), place=names.__getitem__)
    patients = dict(zip(found, read_patients(column, case), strict=True))
    return [patients.get(file) for file in files]


def read_patients(column: Column, case: UnitCase) -> list[str]:
    units, ids = read_units(column, case)
    return ids.take(units).to_pylist()
