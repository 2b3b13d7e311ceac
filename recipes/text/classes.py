"""The classes. They are declared or follow a fixed rule, since reading them from the labels would reveal a rare one."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from lightning_dp.tables import Table

from ..errors import require

MAX_CLASSES = 1000
#: How the classes 0 and 1 may be written, if none were declared.
BINARY_SPELLINGS = (("0", "false", "no", "negative", "neg"), ("1", "true", "yes", "positive", "pos"))
ADVICE = (
    "Declare every class, from what you know without looking at the data: `--model.classes '[low, middle, high]'`, or "
    "`--model.classes 5` for 0 to 4."
)


class Classes:
    """The classes' `names`, in the order of the model's outputs."""

    def __init__(self, declared: int | Sequence[str | int] | None) -> None:
        listed = range(2) if declared is None else range(declared) if isinstance(declared, int) else declared
        require(2 <= len(listed) <= MAX_CLASSES, "model.classes", declared, f"from 2 to {MAX_CLASSES:,} classes")
        self.names = [str(name) for name in listed]
        spellings = BINARY_SPELLINGS if declared is None else [[_plain(name)] for name in self.names]
        self._places = {spelling: place for place, group in enumerate(spellings) for spelling in group}
        are_distinct = len(set(self._places.values())) == len(self.names) and "" not in self._places
        require(are_distinct, "model.classes", declared, "names that differ in more than letter case, and none empty")

    def read(self, table: Table, column: str) -> np.ndarray:
        """The place of each row's class. A label that is none of the classes is refused."""
        rows, texts = table.column(column).distinct_texts()
        labels = np.array([_plain(text) for text in texts.to_pylist()], dtype=object)
        table.refuse(column, (labels == "")[rows], "Give every row a label, or remove the row.")
        places = np.array([self._places.get(label, -1) for label in labels])[rows]
        table.refuse(column, places < 0, f"The classes are {', '.join(self.names)}. {ADVICE}")
        return places


def _plain(label: str) -> str:
    """Without letter case, extra spaces, and the decimals that a whole number gains in a column of floats."""
    words = unicodedata.normalize("NFKC", label).casefold().split()
    return re.sub(r"^'?(-?[0-9]+)([.,]0{1,2}|(\.0+)?e\+00)?$", r"\1", " ".join(words))
