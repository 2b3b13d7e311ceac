from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from lightning_dp.errors import PrivacyError, require_integer, suggests_arguments


class PrivacyUnits(Dataset):
    """Makes people, not rows, what ε protects. Wrap the training set in it last, just inside the DataLoader.

    Units are sampled, and counted by `batch_size` and `len`. A unit's gradient is the mean over its rows, clipped once.
    `training_step` still sees ordinary rows. Without a private strategy, a batch holds all the rows of its units.

    Args:
        dataset: The rows.
        ids: For each row, whose it is: numbers or strings. They are not kept.
        name: What the report calls a unit.
        max_rows_per_unit: Use a fresh random choice of at most this many of a unit's rows in each private step. It
            saves time; ε does not depend on it.
    """

    @suggests_arguments
    def __init__(self, dataset: Any, ids: Any, name: str = "patient", max_rows_per_unit: int | None = None) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, PrivacyUnits):
            raise PrivacyError("`dataset` must be a dataset of rows, with `__len__` and `__getitem__`.")
        if not isinstance(name, str) or not name.strip():
            raise PrivacyError(f"`name` must be a word such as 'patient' or 'user', but is {name!r}.")
        if max_rows_per_unit is not None:
            require_integer("max_rows_per_unit", max_rows_per_unit, at_least=1)
        self.dataset, self.name, self.max_rows_per_unit = dataset, name, max_rows_per_unit
        owners = _numbered(ids, len(dataset))
        #: Unit u's rows are `rows[starts[u]:starts[u + 1]]`.
        self.rows = np.argsort(owners, kind="stable")
        self.starts = np.concatenate([[0], np.cumsum(np.bincount(owners))])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, unit: int) -> list[Any]:
        unit = range(len(self))[unit]
        return [self.dataset[row] for row in self.rows[self.starts[unit] : self.starts[unit + 1]].tolist()]

    def __getitems__(self, units: Sequence[int]) -> list[Any]:
        return [row for unit in units for row in self[unit]]


def _numbered(ids: Any, rows: int) -> np.ndarray:
    """Each row's unit, numbered in order of first appearance."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != rows:
        raise PrivacyError(f"`ids` must be a sequence with one id for each of the dataset's {rows:,} rows.")
    numbers: dict[Any, int] = {}
    owners = np.empty(rows, np.int64)
    for row, value in enumerate(values):
        # A tensor hashes by identity, which would make every row a person of its own.
        value = value.tolist() if isinstance(value, Tensor | np.generic) else value
        if not isinstance(value, int | str | bytes | tuple) and not _is_usable(value):
            raise PrivacyError(f"`ids[{row}]` is missing, or is not a number or a string. Give every row an id.")
        owners[row] = numbers.setdefault(value, len(numbers))
    spellings = {value.strip() if isinstance(value, str) else str(value) for value in numbers}
    if "" in spellings or len(spellings) < len(numbers):
        raise PrivacyError(
            "`ids` has a blank id, or one id in two spellings, such as 7 and '7' or 'a' and 'a ', which would count "
            "one person as two. Give all ids one type, and strip spaces."
        )
    return owners


def _is_usable(value: Any) -> bool:
    try:
        return value is not None and bool(value == value) and type(value).__hash__ not in (None, object.__hash__)
    except TypeError:  # pandas' NA
        return False
