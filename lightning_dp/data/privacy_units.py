"""Groups a dataset's rows by the person whom they belong to."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from lightning_dp.errors import PrivacyError, require_integer, suggests_arguments

if TYPE_CHECKING:
    from lightning_dp.tables.ids import UnitCase


class PrivacyUnits(Dataset):
    """Makes people, not rows, what ε protects. Wrap the training set in it last, just inside the DataLoader.

    Adding or removing all the rows of one unit then changes what is released no more than ε allows.
    Units are sampled, and counted by `batch_size` and `len`. A unit's gradient is the mean over its rows, clipped once.
    `training_step` still sees ordinary rows. Without a private strategy, a batch holds all the rows of its units.

    Args:
        dataset: The rows.
        ids: For each row, whose it is: numbers, strings or tuples of them. `7`, `7.0` and `"007"` are one id. Only a
            digest of each is kept, in memory, so this argument cannot be read back.
        name: What the report calls a unit.
        max_rows_per_unit: Use a fresh random choice of at most this many of a unit's rows in each private step. It
            saves time; ε does not depend on it.
        unit_case: `"ignore"` or `"keep"`, where two ids differ only in letter case.

    Example:
        ```python
        patients = PrivacyUnits(scans, ids=table["patient_id"], name="patient")
        loader = DataLoader(patients, batch_size=64)  # 64 patients, with all their scans
        ```
    """

    @suggests_arguments
    def __init__(
        self,
        dataset: Any,
        ids: Any,
        name: str = "patient",
        max_rows_per_unit: int | None = None,
        unit_case: "UnitCase" = None,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, PrivacyUnits):
            raise PrivacyError("`dataset` must be a dataset of rows, with `__len__` and `__getitem__`.")
        if not isinstance(name, str) or not name.strip():
            raise PrivacyError(f"`name` must be a word such as 'patient' or 'user', but is {name!r}.")
        if max_rows_per_unit is not None:
            require_integer("max_rows_per_unit", max_rows_per_unit, at_least=1)
        self.dataset, self.name, self.max_rows_per_unit = dataset, name, max_rows_per_unit
        self.unit_case = unit_case
        #: `digests` tells whether a unit is also in another `PrivacyUnits`, such as the validation set.
        owners, self.digests = _number_units(ids, len(dataset), unit_case)
        #: Unit u's rows are `rows[starts[u]:starts[u + 1]]`.
        self.rows = np.argsort(owners, kind="stable")
        self.starts = np.concatenate([[0], np.cumsum(np.bincount(owners))])

    def __repr__(self) -> str:
        # The number of rows is left out: only that of the units is public.
        return f"PrivacyUnits({len(self):,} units, name={self.name!r}, max_rows_per_unit={self.max_rows_per_unit})"

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, unit: int) -> list[Any]:
        unit = range(len(self))[unit]
        return [self.dataset[row] for row in self.rows[self.starts[unit] : self.starts[unit + 1]].tolist()]

    def __getitems__(self, units: Sequence[int]) -> list[Any]:
        return [row for unit in units for row in self[unit]]


def _number_units(ids: Any, rows: int, case: "UnitCase") -> tuple[np.ndarray, np.ndarray]:
    """Each row's unit, numbered in order of first appearance, and a digest of each unit's id."""
    from lightning_dp.tables.ids import number_ids  # It loads pandas, which only a run with units needs.

    is_sequence = isinstance(ids, Sequence) or (hasattr(ids, "__array__") and getattr(ids, "ndim", 1) > 0)
    if isinstance(ids, str) or not is_sequence or len(ids) != rows:
        raise PrivacyError(f"`ids` must be a sequence with one id for each of the dataset's {rows:,} rows.")
    return number_ids(ids.numpy(force=True) if isinstance(ids, Tensor) else ids, case)
