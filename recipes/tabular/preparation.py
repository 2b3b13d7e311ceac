"""What is computed from the training rows before step 1. In a private run, each part is charged to its ε."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lightning_dp import PrivateFrequencies, PrivateScaler, PrivateVocabulary, is_private

from .labels import MAX_CLASSES, Target
from .records import BUCKETS, NO_CATEGORY

if TYPE_CHECKING:
    from .data import TabularData

Estimator = TypeVar("Estimator", PrivateFrequencies, PrivateScaler, PrivateVocabulary)


class Preparation:
    """Fits on a data module's training split. A share of None is chosen from the numbers of units and columns."""

    def __init__(self, data: "TabularData") -> None:
        self.data, self.records = data, data.records["training"]
        self.units = int(self.records.units.max()) + 1

    def target(self, share: float | None) -> Target:
        labels, rows = self.data.labels, self.records.rows
        if labels.declared:
            return labels.declared
        share, target = share or self._share(6, least=0.01, most=0.15), Target("number")
        if labels.task != "number":
            found = self._fit(PrivateVocabulary(share, MAX_CLASSES, MAX_CLASSES), labels.text.take(rows).to_pylist())
            target = labels.target_among(found.categories_, lambda: self._coverage(found, share))
        if target.task != "number":
            return target
        scaler = self._fit(PrivateScaler(share), labels.encode(target)[rows])
        return replace(target, centre=float(scaler.centre_), spread=float(scaler.spread_))

    def scaler(self, share: float | None) -> PrivateScaler:
        numbers = self.records.numbers
        return self._fit(PrivateScaler(share or self._share(numbers.shape[1], least=0.02, most=0.25)), numbers)

    def category_frequencies(self, share: float | None) -> PrivateFrequencies:
        buckets, columns = self.records.buckets, self.records.buckets.shape[1]
        frequencies = PrivateFrequencies(BUCKETS, share or self._share(columns, least=0.03, most=0.05), columns)
        return self._fit(frequencies, np.where(buckets == NO_CATEGORY, -1, buckets))

    def _coverage(self, found: PrivateVocabulary, share: float) -> float:
        """The share of the labels that were found. A person with several labels counts more than once in `counts_`."""
        if not self.data.unit or len(found.categories_) <= 2:  # Two labels are too usual to pay for a second look.
            return float(found.counts_.sum()) / self.units
        places = found.transform(self.data.labels.text.take(self.records.rows).to_pylist())
        return float(self._fit(PrivateFrequencies(1, share / 2), np.where(places > 0, 0, -1)).shares_)

    def _share(self, columns: int, least: float, most: float) -> float:
        """The noise on a count's share goes as √(columns / share) / units. This holds it level, within limits."""
        return min(max(columns * (250 / self.units) ** 2, least), most)

    def _fit(self, estimator: Estimator, values: Any) -> Estimator:
        trainer, units = self.data.trainer, self.records.units if self.data.unit else None
        return estimator.fit(trainer, values, units) if is_private(trainer) else estimator.fit_public(values, units)
