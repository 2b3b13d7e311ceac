"""The record that every layout is read into, and the names that say whose eye it shows."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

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
            return self.patient or plain_id(self.image.stem)
        return hashlib.sha256(self.image.array.read(self.image.index).tobytes()).hexdigest()


def patient_in_name(file: Path) -> str | None:
    match = NAMES_A_PATIENT.fullmatch(file.stem)
    return plain_id(match[1] or match[2]) if match else None


def plain_id(text: str) -> str:
    """One spelling for 7, 007, 7.0 and 7,00, and for any letter case."""
    whole = re.fullmatch(r"(\d+)([.,]0{0,2}|\.0+)?", text)
    return whole[1].lstrip("0") or "0" if whole else text.casefold()
