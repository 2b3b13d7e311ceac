"""Decides which photographs are for training, validation and testing."""

import logging
from collections import defaultdict

from ..splits import is_held_out
from .labels import Photograph

log = logging.getLogger(__name__)


def split_photographs(
    photographs: list[Photograph], test_fraction: float, validation_fraction: float, key: str
) -> dict[str, list[Photograph]]:
    """Follow the table's `split` column, or else a hash of the patient or image. Empty splits are left out."""
    # DeepDRiD has no test split, so its validation split is the final test. No training image changes side by this.
    names_test = any(photograph.split == "test" for photograph in photographs)
    splits = defaultdict(list)
    for photograph in photographs:
        split = photograph.split or ("test" if is_held_out(photograph.group, test_fraction, key) else "training")
        if split == "validation" and not names_test:
            split = "test"
        elif split == "training" and is_held_out(photograph.group, validation_fraction, f"{key}/validation"):
            split = "validation"
        splits[split].append(photograph)

    trained, tested = ({photograph.group for photograph in splits.get(name, ())} for name in ("training", "test"))
    if trained & tested:
        log.warning("The `split` column puts a patient in both training and test, so the test figures are optimistic.")
    if not tested:
        log.warning("No image falls in the test split, so there will be no test figures.")
    return dict(splits)
