"""Decides what a privacy unit is, and which photographs are for training, validation and testing."""

import logging
from collections import defaultdict

from ..errors import RecipeError
from ..splits import is_held_out
from .photographs import Photograph

log = logging.getLogger(__name__)


def choose_unit(photographs: list[Photograph], asked: str | None) -> str:
    """The patient wherever the data names one, unless rows were asked for."""
    if asked == "row" or (asked is None and not any(photograph.patient for photograph in photographs)):
        return "row"
    if unnamed := next((photograph for photograph in photographs if not photograph.patient), None):
        reason = f"`data.unit` is {asked}" if asked else "Some file names give a patient"
        raise RecipeError(
            f"{reason}, but nothing says whose eye {unnamed.image} shows. Add a `patient_id` column, name files as in "
            "10_left.jpeg, or protect each image alone with --data.unit row."
        )
    return "patient"


def split_photographs(
    photographs: list[Photograph], test_fraction: float, validation_fraction: float, key: str
) -> dict[str, list[Photograph]]:
    """Follow the data's own split, or else a hash of the patient or image. Empty splits are left out."""
    # DeepDRiD has no test split, so its validation split is the final test. No training image changes side by this.
    names_test = any(photograph.split == "test" for photograph in photographs)
    splits = defaultdict(list)
    for photograph in photographs:
        split = photograph.split or ("test" if is_held_out(photograph.group, test_fraction, key) else "training")
        if split == "validation" and not names_test:
            split = "test"
        elif split == "training" and validation_fraction:
            split = "validation" if is_held_out(photograph.group, validation_fraction, f"{key}/validation") else split
        splits[split].append(photograph)
    if "test" not in splits:
        log.warning("No image falls in the test split, so there will be no test figures.")
    return dict(splits)


def check_patients_stay_together(splits: dict[str, list[Photograph]], unit: str) -> None:
    """Held-out figures are exact, so they would give away a patient whom ε is meant to cover."""
    trained = {photograph.patient for photograph in splits["training"]} - {None}
    for split in ("validation", "test"):
        if shared := next((photograph for photograph in splits.get(split, ()) if photograph.patient in trained), None):
            if unit == "patient":
                raise RecipeError(
                    f"{shared.image} is held out, but its patient has training images too. Keep each patient on one "
                    "side, remove the split so that one is drawn, or protect each image alone with --data.unit row."
                )
            log.warning(f"A patient is in both training and {split}, so the {split} figures are optimistic.")
