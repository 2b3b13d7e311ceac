"""How common each of a public set of ids is, and the class weights that follow."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dp.errors import PrivacyError, refuse_if, require_integer, suggests_arguments
from lightning_dp.preprocessing.estimator import Allowance, PrivateEstimator


class PrivateFrequencies(PrivateEstimator):
    """The share of the units that has each id. A person with several rows is spread evenly over them.

    `values` has an id for each row, or a row of ids. One outside 0 to `size` − 1 is not counted.

    Args:
        size: The number of ids. Choose it without looking at the data.
        budget_share: As for `private_mean`.
        ids_per_row: Needed for rows of ids, and chosen without the data too. A row that has more counts for less.

    Attributes:
        shares_: For each id. Noise may take one below 0 or above 1.
        noise_: The standard deviation of that noise.

    Example:
        ```python
        shares = PrivateFrequencies(4096).fit(trainer, HashedVocabulary(4096).transform(diagnoses)).shares_
        ```
    """

    shares_: Tensor
    noise_: float

    @suggests_arguments
    def __init__(self, size: int, budget_share: float = 0.02, ids_per_row: int | None = None) -> None:
        super().__init__(budget_share)
        self.size = require_integer("size", size, at_least=1)
        self.ids_per_row = None if ids_per_row is None else require_integer("ids_per_row", ids_per_row, at_least=1)

    def _shape(self, rows: np.ndarray, owners: np.ndarray) -> tuple[int, ...]:
        """Without the rows' width, which may be the length of the longest record."""
        is_wide = rows.size > len(rows)
        refuse_if(
            is_wide and not self.ids_per_row, "Give one id for each row, or `PrivateFrequencies(ids_per_row=...)`."
        )
        return super()._shape(rows, owners)[:1]

    def _rows(self, values: Any) -> np.ndarray:
        with contextlib.suppress(TypeError, ValueError):  # Their messages could quote data.
            ids = np.asarray(values.numpy(force=True) if isinstance(values, Tensor) else values, dtype=np.float64)
            if ids.ndim in (1, 2) and 0 not in ids.shape[1:]:
                return np.where((ids >= 0) & (ids < self.size) & (ids == np.floor(ids)), ids, -1).astype(np.int64)
        raise PrivacyError("`values` must hold whole numbers. A `PrivateVocabulary` turns names into them.")

    def _release(self, rows: np.ndarray, owners: np.ndarray, allowance: Allowance) -> list[float]:
        ids, sizes = rows.reshape(len(rows), -1), np.bincount(owners)
        pairs, repeats = np.unique((owners[:, None] * self.size + ids)[ids >= 0], return_counts=True)
        units, own_ids = np.divmod(pairs, self.size)
        weights, bound = repeats / sizes[units], math.sqrt(self.ids_per_row or 1)
        # A row that holds one id in several columns would move its count by more than the bound allows.
        lengths = np.sqrt(np.bincount(units, weights**2))
        counts = np.bincount(own_ids, weights * bound / lengths[units].clip(min=bound), self.size)
        return [allowance.sigma * bound, *allowance.noised(counts, bound).round(3).tolist()]

    def _adopt(self, released: list[float], shape: tuple[int, ...]) -> None:
        self.noise_, self.shares_ = released[0] / shape[0], torch.tensor(released[1:]) / shape[0]


class PrivateClassWeights(PrivateFrequencies):
    """Weights that balance the classes in a loss.

    The rarest class gets 1 and the others less, since an example that is clipped already gains nothing from more.

    Args:
        classes: Their number. Labels count from 0.
        budget_share: As for `private_mean`.

    Attributes:
        weights_: For each class, above 0 and at most 1.
        shares_: Each class's share. They add up to 1, and none is taken to be smaller than the noise.

    Example:
        ```python
        loss = nn.CrossEntropyLoss(weight=PrivateClassWeights(classes=3).fit(trainer, labels).weights_)
        ```
    """

    weights_: Tensor
    shares_: Tensor

    @suggests_arguments
    def __init__(self, classes: int, budget_share: float = 0.02) -> None:
        self.classes = require_integer("classes", classes, at_least=2)
        super().__init__(classes, budget_share)

    def _adopt(self, released: list[float], shape: tuple[int, ...]) -> None:
        super()._adopt(released, shape)
        shares = self.shares_.clamp(min=max(self.noise_, 1 / shape[0]))
        self.shares_, self.weights_ = shares / shares.sum(), shares.min() / shares
