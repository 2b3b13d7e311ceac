"""The data module: tables of labelled texts, or synthetic ones."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_dp import PrivacyUnits
from lightning_dp.tables import (
    Table,
    UnitCase,
    column_key,
    find_unit_columns,
    group_by_id,
    likeliest_unit,
    read_units,
    refuse_unnamed_unit,
)

from ..base import RecipeData
from ..errors import RecipeError, require
from ..splits import is_held_out
from ..tabular.columns import ROW_IDS, find_columns
from ..tabular.records import split_rows
from .encoders import pad
from .features import embed_all
from .files import USUAL_NAMES, choose_column, find_tables, read_file, read_texts
from .synthetic import synthetic_reviews

if TYPE_CHECKING:
    from .model import TextClassifier

log = logging.getLogger(__name__)

STEPS_PER_EPOCH = 10
MAX_FEATURE_BATCH, MAX_TOKEN_BATCH = 16_384, 1024
EVALUATION_FEATURES, EVALUATION_TEXTS = 4096, 32
NAME_COLUMNS = "Name the columns with `--data.text COLUMN` and `--data.label COLUMN`, and save the table as CSV UTF-8."
SAME_COLUMNS = "Give it the columns of the training table, or move it out of the folder."


@dataclass(frozen=True)
class Split:
    """Some `rows` of a table, each with its text and its owner's id in its plainest spelling."""

    table: Table
    rows: np.ndarray
    texts: np.ndarray
    owners: np.ndarray

    def select(self, mask: np.ndarray) -> "Split":
        return Split(self.table, self.rows[mask], self.texts[mask], self.owners[mask])


class TextData(RecipeData):
    """Tables with a text and a label in each row.

    Args:
        path: A CSV, TSV or Parquet file, or a folder with one, or with files named `train`, `dev` and `test`. Without
            it, the texts are synthetic.
        text: The column of texts. By default one with a usual name, such as `text`, `sentence` or `review`.
        label: The column of labels. By default one with a usual name, such as `label`, `class` or `sentiment`.
        unit: The column of the person to protect, or `row`. By default one with a usual name, such as `user_id`.
        batch_size: The expected number of units in a batch, for each process. By default a tenth of them in all, and at
            most 16,384, or 1,024 if the encoder is trained.
        test_fraction: The share of units to test on. Unused if the data has its own split.
        validation_fraction: The share of the training split to hold out for tuning. Unused if a file holds that split.
        split_key: Any text. Another key gives another split.
        synthetic_size: The number of synthetic customers.
        unit_case: `ignore` or `keep`, where two people's ids differ only in letter case.
    """

    #: One vector for each training unit. As private as the texts, so never written to disk.
    unit_features: Tensor

    def __init__(
        self,
        path: str | None = None,
        text: str | None = None,
        label: str | None = None,
        unit: str | None = None,
        batch_size: int | None = None,
        test_fraction: float = 0.2,
        validation_fraction: float = 0.0,
        split_key: str = "text",
        synthetic_size: int = 3000,
        unit_case: UnitCase = None,
    ) -> None:
        super().__init__(path, batch_size, test_fraction, validation_fraction, synthetic_size)
        texts, labels = ([text] if text else USUAL_NAMES["text"]), ([label] if label else USUAL_NAMES["label"])
        files = {} if self.path is None else find_tables(self.path)
        if files:
            table = read_file(files.pop("training"), texts, labels, remedy=NAME_COLUMNS)
        else:
            table, texts, labels = synthetic_reviews(synthetic_size), ["text"], ["label"]
        self.text_column, self.label_column = choose_column(table, "text", texts), choose_column(table, "label", labels)
        require(self.text_column != self.label_column, "data.label", label, "another column than the text")
        self.unit_case = unit_case
        self.owner_column, self.unit = self._choose_unit(table, unit)

        columns = [table.names[self.text_column]], [table.names[self.label_column]]
        given = {name: self._read(read_file(file, *columns, remedy=SAME_COLUMNS)) for name, file in files.items()}
        self.splits = self._divide(self._read(table), given, split_key)
        self.datasets: dict[str, Dataset] = {}

    @property
    def tests_on_protected_units(self) -> bool:
        return bool(self._protected_held_out_rows())

    def drop_protected_held_out_rows(self) -> None:
        """Leave in the validation and test splits only people who are not trained on."""
        for name, is_protected in self._protected_held_out_rows().items():
            split = self.splits.pop(name)
            self.datasets.pop(name, None)
            if not is_protected.all():
                self.splits[name] = split.select(~is_protected)

    def setup(self, stage: str) -> None:
        """Read the labels as the model's classes, and pass each text through the encoder once."""
        model = self._model
        model.text_column = self.text_column
        unread = {name: split for name, split in self.splits.items() if name not in self.datasets}
        if not unread:
            return
        labels = {
            name: torch.from_numpy(model.labels.read(split.table, self.label_column)[split.rows])
            for name, split in unread.items()
        }
        model.encoder.to(self.trainer.strategy.root_device)
        self.datasets |= {name: self._dataset(name, labels[name]) for name in unread}
        model.encoder.to(model.device)

    def train_dataloader(self) -> DataLoader:
        largest = MAX_TOKEN_BATCH if self._model.trains_encoder else MAX_FEATURE_BATCH
        shared = min(len(self.unit_features) / STEPS_PER_EPOCH, largest) / self.trainer.world_size
        return self._loader("training", self.batch_size or math.ceil(shared), by_unit=True)

    def evaluation_loaders(self, split: str) -> list[DataLoader]:
        if split not in self.datasets:
            return []
        size = EVALUATION_TEXTS if self._model.trains_encoder else EVALUATION_FEATURES
        return [self._loader(split, size, by_unit=split == "validation" and self._model.validates_privately)]

    @property
    def _model(self) -> "TextClassifier":
        return cast("TextClassifier", self.trainer.lightning_module)

    def _protected_held_out_rows(self) -> dict[str, np.ndarray]:
        """For each held-out split with rows of people who are trained on, a mask of those rows."""
        if not self.unit:
            return {}
        # Files are read one by one, so nothing has yet compared the letter case of their ids.
        spelling = str if self.unit_case == "keep" else str.casefold
        trained = set(map(spelling, self.splits["training"].owners))
        held_out = {name: split.owners for name, split in self.splits.items() if name != "training"}
        masks = {name: np.array([spelling(owner) in trained for owner in owners]) for name, owners in held_out.items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def _choose_unit(self, table: Table, unit: str | None) -> tuple[str | None, str | None]:
        """The column of the rows' owners, and the word for an owner if it is they whom ε protects."""
        people, taken = find_unit_columns(table), [self.text_column, self.label_column]
        if unit is None:
            owner = likeliest_unit(table, {key: word for key, word in people.items() if key not in taken})
        elif unit == "row":
            owner = next((key for key in people if key not in taken), None)
        else:
            by_word = [key for key, word in people.items() if word == unit and column_key(unit) not in table.columns]
            owner = (by_word or find_columns(table, "data.unit", [unit]))[0]
            require(owner not in taken, "data.unit", unit, "another column than the text and the label")
        if owner is None and unit is None:
            refuse_unnamed_unit(table, known=[*taken, "split"], ids=ROW_IDS)
            log.warning("No column of people was found, so ε protects one row. Name one with `--data.unit COLUMN`.")
        return owner, people.get(owner, table.names[owner]) if owner and unit != "row" else None

    def _read(self, table: Table) -> Split:
        texts, rows = np.array(read_texts(table, self.text_column), dtype=object), np.arange(len(table))
        if self.owner_column not in table.columns:
            if self.unit:
                raise RecipeError(f"{table.source} does not say which {self.unit} each row is from. {SAME_COLUMNS}")
            # A row is known by its text, since its position depends on the rows above it.
            return Split(table, rows, texts, texts)
        # A person stays on one side of a split even when rows are the unit, or the test would reward knowing them.
        column = table.column(self.owner_column)
        try:
            owners, ids = read_units(column, self.unit_case) if self.unit else group_by_id(column)
        except RecipeError as error:
            raise RecipeError(f"{error} To protect single rows instead, give `--data.unit row`.") from error
        return Split(table, rows, texts, ids.to_numpy(zero_copy_only=False)[owners])

    def _divide(self, whole: Split, given: dict[str, Split], key: str) -> dict[str, Split]:
        """The splits that have rows. Those that are not `given` as files are held out of the training table."""
        test, validation = (0.0 if name in given else self.fractions[name] for name in ("test", "validation"))
        # In lower case, a person's side of the split does not depend on `unit_case`.
        ids, owners = np.unique(np.array([owner.lower() for owner in whole.owners], object), return_inverse=True)
        if not given:
            masks = split_rows(whole.table, ids.tolist(), owners, test, validation, key)
        elif "split" in whole.table:
            raise RecipeError(f"{whole.table.source} has a `split` column, and files of splits beside it. Keep one.")
        else:
            held_out = np.array([is_held_out(name, validation, f"{key}/validation") for name in ids])[owners]
            masks = {"training": ~held_out, "validation": held_out}
        splits = {name: whole.select(mask) for name, mask in masks.items() if mask.any()}
        if "training" not in splits:
            raise RecipeError(f"{whole.table.source} has no row left to train on. Check `split`, or hold out less.")
        return splits | given

    def _dataset(self, name: str, labels: Tensor) -> Any:
        model, split = self._model, self.splits[name]
        tokens = model.encoder.tokenize(split.texts.tolist())
        if name == "training" or not model.trains_encoder:
            features = embed_all(model.encoder, tokens, f"Reading {name} texts", not self.trainer.is_global_zero)
        if name == "training":
            self.unit_features = _mean_by(split.owners, features) if self.unit else features
        if model.trains_encoder:
            return list(zip(tokens, labels, strict=True))
        return TensorDataset(features, labels)  # A private step indexes this kind in one go.

    def _loader(self, split: str, batch_size: int, by_unit: bool) -> DataLoader:
        dataset = self.datasets[split]
        if self.unit and by_unit:
            dataset = PrivacyUnits(dataset, self.splits[split].owners.tolist(), name=self.unit, unit_case="keep")
        collate = _collate_tokens if self._model.trains_encoder else None
        return DataLoader(dataset, batch_size, shuffle=split == "training", collate_fn=collate)


def _collate_tokens(rows: Sequence[tuple[Tensor, Tensor]]) -> tuple[dict[str, Tensor], Tensor]:
    tokens, labels = zip(*rows, strict=True)
    return pad(tokens), torch.stack(labels)


def _mean_by(owners: np.ndarray, features: Tensor) -> Tensor:
    units = torch.from_numpy(np.unique(owners, return_inverse=True)[1])
    counts = units.bincount()
    return features.new_zeros(len(counts), features.shape[1]).index_add_(0, units, features) / counts[:, None]
