"""What the scikit-learn style estimators share: the unit of each row, the noise, and the booking."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_dp.accounting import Receipt
from lightning_dp.accounting.side_releases import MEAN
from lightning_dp.core import SecretRandom
from lightning_dp.data.privacy_units import PrivacyUnits
from lightning_dp.errors import PrivacyError, refuse_if, repr_of_call, require_number
from lightning_dp.preprocessing.booking import released_once


@dataclass(frozen=True)
class Allowance:
    """One Gaussian release with multiplier `sigma`, or a part of one."""

    sigma: float
    random: SecretRandom
    #: The chance with which a threshold may give a unit away.
    exposure: float = 0.0

    def part(self, share: float) -> "Allowance":
        """Parts whose shares add up to 1 are together one release, although later ones depend on earlier ones."""
        return Allowance(self.sigma / share**0.5, self.random)

    def noised(self, sums: np.ndarray, sensitivity: float) -> np.ndarray:
        """`sums` with noise. One unit may move them by a length of `sensitivity` at most."""
        noised = torch.tensor(sums.ravel(), dtype=torch.float64)
        self.random.add_normal(noised, self.sigma * sensitivity)
        return noised.numpy().reshape(sums.shape)


class PrivateEstimator(ABC):
    """Fits a statistic of the training set for a share of the run's budget, as `private_mean` does."""

    purpose: ClassVar[str] = MEAN
    #: The hash of the last fit's result, by which a run knows whether it has paid for it. Empty after `fit_public`.
    _fingerprint: tuple[int, ...] | None = None

    def __init__(self, budget_share: float) -> None:
        self.budget_share = require_number("budget_share", budget_share, above=0, below=1)

    def fit(self, trainer: Trainer, values: Any, units: Any = None) -> Self:
        """Call it before step 1. From `setup` or `on_fit_start`, a resume gets the stored result and spends nothing.

        Args:
            trainer: Its strategy must be private.
            values: The training set's rows, along the first axis.
            units: The training set's `PrivacyUnits`, or each row's id. Each person then counts once, however many rows
                they have. By default each row is a unit.
        """
        rows, owners = self._read(values, units)

        def release(receipt: Receipt, random: SecretRandom) -> list[float]:
            return self._release(rows, owners, Allowance(receipt.redeem(), random, receipt.exposure))

        shape, name = self._shape(rows, owners), type(self).__name__
        released = released_once(trainer, name, shape, repr(self), self.budget_share, release, self.purpose)
        self._adopt(released, shape)
        self._fingerprint = (hash(tuple(released)),)
        return self

    def fit_public(self, values: Any, units: Any = None) -> Self:
        """Fit with no noise and no charge, on public data or for a baseline. **No ε covers the result.**"""
        rows, owners = self._read(values, units)
        self._fingerprint = ()
        self._adopt(self._release(rows, owners, Allowance(0.0, SecretRandom((0,)))), self._shape(rows, owners))
        return self

    def is_accounted(self, releases: Iterable[list[float]] | None) -> bool:
        """Whether it is unfitted, or its fit is among a run's `releases`. None stands for any private fit."""
        if not self._fingerprint:
            return self._fingerprint is None
        return releases is None or any(self._fingerprint == (hash(tuple(release)),) for release in releases)

    def __repr__(self) -> str:
        return repr_of_call(self)

    def __getattr__(self, name: str) -> Any:
        is_fitted_attribute = name.endswith("_") and name in type(self).__annotations__
        hint = " Call `fit(trainer, values)` first." if is_fitted_attribute else ""
        raise AttributeError(f"`{type(self).__name__}` has no `{name}`.{hint}")

    @abstractmethod
    def _rows(self, values: Any) -> Any:
        """`values`, checked. What a row becomes must depend on that row alone."""

    @abstractmethod
    def _release(self, rows: Any, owners: np.ndarray, allowance: Allowance) -> list[float]:
        """The only place that reads the rows."""

    @abstractmethod
    def _adopt(self, released: list[float], shape: tuple[int, ...]) -> None:
        """Set the fitted attributes."""

    def _read(self, values: Any, units: Any) -> tuple[Any, np.ndarray]:
        rows = self._rows(values)
        refuse_if(not len(rows), "`values` has no rows.")
        return rows, _owners(units, len(rows))

    def _shape(self, rows: Any, owners: np.ndarray) -> tuple[int, ...]:
        return int(owners.max()) + 1, *getattr(rows, "shape", ())[1:]


def _owners(units: Any, rows: int) -> np.ndarray:
    """Each row's unit, numbered from zero."""
    if units is None:
        return np.arange(rows)
    if not isinstance(units, PrivacyUnits):
        units = PrivacyUnits(range(rows), units)
    if len(units.rows) != rows:
        raise PrivacyError("`values` must have one row for each row of `units`, in the order of its dataset.")
    owners = np.empty(rows, np.int64)
    owners[units.rows] = np.repeat(np.arange(len(units)), np.diff(units.starts))
    return owners
