"""The data module: a table with a label for each row, or synthetic payments."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_dp import PrivacyUnits, is_private
from lightning_dp.tables import Table, UnitCase, column_key, find_unit_columns, likeliest_unit, refuse_unnamed_unit

from ..base import RecipeData
from ..errors import RecipeError, require
from .cells import hash_with_column, read_cells
from .columns import LABEL_NAMES, ROW_IDS, ROW_NUMBERS, find_columns, find_label, read_people
from .dates import DateOrder
from .files import read_file
from .labels import Labels, Task
from .layout import refuse_row_as_header
from .records import Records, Schema, split_rows
from .synthetic import synthetic_payments

if TYPE_CHECKING:
    from .model import TabularModel

log = logging.getLogger(__name__)

STEPS_PER_EPOCH = 10
MAX_BATCH = 32_768
EVALUATION_BATCH = 4096


class TabularData(RecipeData):
    """A table with a label for each row.

    Args:
        path: A CSV, gzipped CSV or Parquet file, or a folder that holds one. Without it, the rows are made-up payments.
        label: The label column. By default one with a usual name, such as `is_fraud`, `label` or `class`.
        task: `binary` for 0 and 1, true and false, or yes and no; `classes`; or `number`. By default a private
            selection of the common labels decides.
        classes: The names of all the classes. By default they are the common labels, found for a share of ε.
        positive: The label to tell from all the others, which makes the task `binary`.
        unit: The column of the person to protect, or `row`. By default one with a usual name, such as `customer_id`.
        numeric: Columns in which text is an error.
        categorical: Columns whose numbers are codes, not quantities.
        ignore: Columns to leave out.
        decimal: The decimal mark, a point or a comma. Needed only where the table leaves it in doubt.
        date_order: `dmy` or `mdy`, for dates such as 01/02/2024. Needed only where the table leaves it in doubt.
        batch_size: The expected number of units in a batch, for each process. By default a tenth of them in all.
        test_fraction: The share of units to test on. Unused if the table has a `split` column.
        validation_fraction: The share of the training split to hold out for tuning.
        split_key: Any text. Another key gives another split.
        synthetic_size: The number of synthetic customers.
        unit_case: `ignore` or `keep`, where two people's ids differ only in letter case.
    """

    def __init__(
        self,
        path: str | None = None,
        label: str | None = None,
        task: Task | None = None,
        classes: list[str | int] | None = None,
        positive: str | int | bool | None = None,
        unit: str | None = None,
        numeric: list[str] | None = None,
        categorical: list[str] | None = None,
        ignore: list[str] | None = None,
        decimal: str | None = None,
        date_order: DateOrder = None,
        batch_size: int | None = None,
        test_fraction: float = 0.2,
        validation_fraction: float = 0.0,
        split_key: str = "tabular",
        synthetic_size: int = 8000,
        unit_case: UnitCase = None,
    ) -> None:
        super().__init__(path, batch_size, test_fraction, validation_fraction, synthetic_size)
        require(decimal in (None, ".", ","), "data.decimal", decimal, "a point or a comma")
        require(date_order in (None, "dmy", "mdy"), "data.date_order", date_order, "dmy or mdy")

        table = synthetic_payments(synthetic_size) if self.path is None else _read_labelled(self.path, label)
        is_named, label = label is not None, find_label(table, label)
        refuse_row_as_header(table, label, is_named)
        if self.synthetic and classes is None and label == "isfraud":
            task = task or "binary"
        self.labels = Labels(table, label, task, classes, None if positive is None else str(positive), decimal)
        people = find_unit_columns(table)
        owner = _choose_owner(table, people, unit)
        self.unit = people.get(owner, table.names[owner]) if owner and unit != "row" else None
        if owner is None and unit is None:
            refuse_unnamed_unit(table, known=[label, "split", *map(column_key, numeric or [])], ids=ROW_IDS)
        ignored = find_columns(table, "data.ignore", ignore or [])
        left_out = {label, owner, "split", *people, *ROW_IDS, *ROW_NUMBERS, *ignored}
        self.schema = _schema(table, left_out, numeric or [], categorical or [], decimal, date_order)
        require(owner != label, "data.unit", unit, "another column than the label")

        numbers, buckets, digests = self.schema.read(table)
        # A person stays on one side even when rows are the unit, or the test would reward knowing them.
        if owner:
            ids, owners = read_people(table, owner, unit_case, protected=bool(self.unit))
        else:
            ids, owners = _identify_rows(table, digests)
        places = np.arange(len(table))
        records = Records(numbers, buckets, places, owners if self.unit else places)
        splits = split_rows(table, ids, owners, test_fraction, validation_fraction, split_key)
        if "training" not in splits:
            raise RecipeError(f"{table.source} has no row left to train on. Check `split`, or hold out less.")
        self.records = {split: records.select(rows) for split, rows in splits.items()}
        #: For each row of the table, whether its unit is trained on.
        self._is_protected = np.isin(records.units, records.units[splits["training"]])
        if self.labels.declared and len(np.unique(self.labels.encode(self.labels.declared))) == 1:
            log.warning(f"Every row has the same `{table.names[label]}`, so there is nothing to learn.")
        if not self.unit and unit is None:
            log.warning("No column names a person, so ε protects one row. Name one with `--data.unit COLUMN`.")

    @property
    def tests_on_protected_units(self) -> bool:
        return any(self._is_protected[part.rows].any() for split, part in self.records.items() if split != "training")

    def drop_protected_held_out_rows(self) -> None:
        """Leave in the validation and test splits only people who are not trained on."""
        for split in self.records.keys() - {"training"}:
            records = self.records.pop(split)
            if (others := ~self._is_protected[records.rows]).any():
                self.records[split] = records.select(others)

    def setup(self, stage: str) -> None:
        cast("TabularModel", self.trainer.lightning_module).prepare_for(self, stage)

    def train_dataloader(self) -> DataLoader:
        records = self.records["training"]
        sizes = np.bincount(records.units)
        # A private step averages each person's rows. Weighted so, it sums them, and one fraud among a hundred payments
        # counts as much as one alone. Clipping bounds the person all the same.
        rows = self._rows(records, sizes[records.units] if is_private(self.trainer) else None)
        dataset: Dataset = PrivacyUnits(rows, records.units, name=self.unit) if self.unit else rows
        shared = min(len(sizes) / STEPS_PER_EPOCH, MAX_BATCH) / self.trainer.world_size
        return DataLoader(dataset, batch_size=self.batch_size or math.ceil(shared), shuffle=True)

    def evaluation_loaders(self, split: str) -> list[DataLoader]:
        if (records := self.records.get(split)) is None:
            return []
        if self.unit and split == "validation" and self.trainer.lightning_module.validates_privately:
            units = PrivacyUnits(self._rows(records), records.units, name=self.unit)
            return [DataLoader(units, math.ceil(EVALUATION_BATCH * len(units) / len(records.units)))]
        return [DataLoader(self._rows(records), EVALUATION_BATCH)]

    def _rows(self, records: Records, weights: np.ndarray | None = None) -> TensorDataset:
        model = cast("TabularModel", self.trainer.lightning_module)
        labels = torch.tensor(self.labels.encode(model.target)[records.rows])
        return TensorDataset(
            model.scaler.transform(records.numbers),
            torch.from_numpy(records.buckets),
            labels.long() if model.target.outputs > 1 else labels.float(),
            torch.ones(len(labels)) if weights is None else torch.from_numpy(weights).float(),
        )


def _read_labelled(path: Path, label: str | None) -> Table:
    layouts = [[label]] if label else [[name] for group in LABEL_NAMES for name in group]
    return read_file(path, layouts, "If the label has another name, give `--data.label COLUMN`.")


def _choose_owner(table: Table, people: dict[str, str], unit: str | None) -> str | None:
    if unit is None:
        return likeliest_unit(table, people)
    if unit == "row":
        return next(iter(people), None)
    by_word = [key for key, word in people.items() if word == unit and column_key(unit) not in table.columns]
    return (by_word or find_columns(table, "data.unit", [unit]))[0]


def _schema(
    table: Table,
    left_out: set[str | None],
    numeric: list[str],
    categorical: list[str],
    decimal: str | None,
    order: DateOrder,
) -> Schema:
    numeric = find_columns(table, "data.numeric", numeric)
    categorical = find_columns(table, "data.categorical", categorical)
    for key in set(numeric) & set(categorical):
        raise RecipeError(f"`{table.names[key]}` is in both `data.numeric` and `data.categorical`. Choose one.")
    if not (features := sorted(table.columns.keys() - left_out)):
        raise RecipeError(f"{table.source} has no column to learn from, besides the label and ids.")
    return Schema(features, numeric, categorical, decimal, order, reads_dates=True)


def _identify_rows(table: Table, digests: np.ndarray) -> tuple[list[str], np.ndarray]:
    """A row is known by what it holds, since its position depends on the rows above it."""
    for key in table.columns.keys() & ROW_IDS:
        digests = digests + hash_with_column(read_cells(table, key, ".").hashes, key)
    return [str(digest) for digest in digests.tolist()], np.arange(len(digests))
