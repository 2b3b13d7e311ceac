"""Reads the label column, and settles what is to be predicted: from the user's options, or by a private selection."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_dp.tables import Table, parse_numbers

from ..errors import RecipeError, require
from .cells import read_cells
from .files import lower_text

Task = Literal["binary", "classes", "number"]

BLANK = ("", "nan", "na", "n/a", "null")
POSITIVE = ("1", "true", "t", "yes", "y", "fraud", "fraudulent", "positive")
NEGATIVE = ("0", "-1", "false", "f", "no", "n", "legit", "legitimate", "genuine", "normal", "not fraud", "negative")
MAX_CLASSES = 100
# Numbers are classes if so few of them are the labels of so many of the units.
MOST_NUMBERED_CLASSES, LEAST_COVERAGE = 10, 0.9
DECLARE = (
    "Say what the label is, from what you know without looking at the data: `--data.classes '[low, middle, high]'`, "
    "`--data.positive VALUE` or `--data.task number`."
)


@dataclass(frozen=True)
class Target:
    """What the model predicts. Each part was declared, or is a private release."""

    task: Task
    classes: list[str] = field(default_factory=list)
    centre: float = 0.0
    spread: float = 1.0

    @property
    def outputs(self) -> int:
        """Two classes need one score, which halves the weights that receive noise."""
        return len(self.classes) if len(self.classes) > 2 else 1


class Labels:
    """The label of each row of a table. `declared` is None until a private selection has found the classes."""

    def __init__(
        self,
        table: Table,
        key: str,
        task: Task | None,
        classes: Sequence[str | int] | None,
        positive: str | None,
        decimal: str | None,
    ) -> None:
        require(task in (None, "binary", "classes", "number"), "data.task", task, "binary, classes or number")
        implied = {"binary": positive, "classes": classes}
        tasks = {task, *(name for name, option in implied.items() if option is not None)} - {None}
        if len(tasks) > 1:
            raise RecipeError("`data.task`, `data.classes` and `data.positive` disagree. Set all but one to null.")
        self.table, self.key, self.positive, self.decimal = table, key, positive, decimal
        self.column, self.text = table.column(key), _one_spelling(lower_text(table, key))
        self.column.refuse(_is_in(self.text, BLANK), "is empty, NA or null. Give every row a label, or remove the row.")

        self.task = tasks.pop() if tasks else None
        self.declared = Target("classes", _checked(classes)) if classes is not None else None
        if self.task == "binary":
            self.declared = Target("binary")
            self._check_binary()
        elif self.declared:
            names = ", ".join(self.declared.classes)
            self.column.refuse(self.encode(self.declared) < 0, f"is none of the declared classes: {names}.")
        elif self.task == "number":
            self.encode(Target("number"))

    def target_among(self, selected: list[str], coverage: Callable[[], float]) -> Target:
        """`selected` are the common labels, commonest first. `coverage` gives about their share of all labels."""
        are_numbers = not selected or not np.isnan(np.fmax(*parse_numbers(pa.array(selected)))).any()
        are_few = 0 < len(selected) <= MOST_NUMBERED_CLASSES
        if self.task is None and are_numbers and not (are_few and coverage() >= LEAST_COVERAGE):
            if _is_in(self.text, POSITIVE + NEGATIVE).all():
                raise RecipeError(
                    f"There are too few units to tell in private that the label is a yes or a no. {DECLARE}"
                )
            return Target("number")
        spellings = [len(set(selected) & set(side)) for side in (NEGATIVE, POSITIVE)]
        if max(spellings) == 1 and sum(spellings) == len(selected):
            self._refuse(~_is_in(self.text, POSITIVE + NEGATIVE), "is not a yes or a no, as the common labels are.")
            return Target("binary")
        if len(selected) < 2:
            raise RecipeError(f"Fewer than two labels are common enough to be named in private. {DECLARE}")
        return Target("classes", selected if len(selected) == 2 else sorted(selected))

    def encode(self, target: Target) -> np.ndarray:
        """For each row: 0 or 1, its class's place or else −1, or its distance from the centre in spreads."""
        if target.task == "number":
            numbers = read_cells(self.table, self.key, self.decimal).numbers
            self._refuse(np.isnan(numbers), "is not a number, and the label was taken to be one.")
            return (numbers - target.centre) / target.spread
        if target.task == "classes":
            return pc.index_in(self.text, _plain(target.classes)).fill_null(-1).to_numpy()
        return _is_in(self.text, POSITIVE if self.positive is None else _plain([self.positive]).to_pylist())

    def _check_binary(self) -> None:
        if self.positive is None:
            self.column.refuse(
                ~_is_in(self.text, POSITIVE + NEGATIVE),
                "is not 0 or 1, true or false, or yes or no. For others, name the rare one: `--data.positive VALUE`.",
            )
        elif not self.encode(Target("binary")).any():
            name, source = self.table.names[self.key], self.table.source
            raise RecipeError(f"`data.positive` is {self.positive!r}, but no `{name}` in {source} is.")

    def _refuse(self, rows: np.ndarray, problem: str) -> None:
        self.column.refuse(rows, f"{problem} {DECLARE}")


def _checked(classes: Sequence[str | int]) -> list[str]:
    names = [str(name) for name in classes]
    is_sound = 2 <= len(names) == len(set(_plain(names).to_pylist()) - set(BLANK)) <= MAX_CLASSES
    require(is_sound, "data.classes", classes, f"from 2 to {MAX_CLASSES} names that differ in more than letter case")
    return names


def _plain(names: Sequence[str]) -> pa.Array:
    return _one_spelling(pc.utf8_lower(pa.array([name.strip() for name in names], pa.large_string())))


def _one_spelling(text: pa.Array) -> pa.Array:
    """For accents, spaces, and a whole number that has passed through a column of floats. 1.000 may be a thousand."""
    words = text.dictionary_encode()
    plain = [" ".join(unicodedata.normalize("NFC", word).split()) for word in words.dictionary.to_pylist()]
    whole = pc.replace_substring_regex(pa.array(plain, text.type), r"^(-?[0-9]+)[.,](0{1,2}|0{4,})$", r"\1")
    return whole.take(words.indices)


def _is_in(text: pa.Array, values: Sequence[str]) -> np.ndarray:
    return pc.is_in(text, pa.array(values)).to_numpy(zero_copy_only=False)
