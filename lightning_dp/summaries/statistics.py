"""One noised count, sum or average. Each is (ε, δ)-DP for adding or removing one unit, and keeps their number private.

Without `units`, each row is a unit. Values are rounded to a fine grid and get OpenDP's discrete noise, so that no
floating-point artefact of a sum or of a sampler can show through.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar

from lightning_dp.accounting.unit_names import PERSON, ROW
from lightning_dp.errors import PrivacyError, require_number
from lightning_dp.summaries.bounding import checked_budget
from lightning_dp.summaries.discrete_noise import DiscreteNoise, LedgerLike
from lightning_dp.summaries.distributions import margin
from lightning_dp.tables.cells import Column, read_numbers
from lightning_dp.tables.ids import UnitCase, read_units
from lightning_dp.text import figure

_GRID_BITS = 30
_LARGEST_BOUND = 1e100


@dataclass(frozen=True)
class NoisedStatistic:
    """A noised value. The interval from `low` to `high` holds the bounded true one with probability `confidence`.

    Example:
        ```python
        count = private_count(table["has_diabetes"], epsilon=0.5)
        print(count.low, count.high)
        ```
    """

    value: float
    low: float
    high: float
    noise_std: float
    confidence: float
    epsilon: float
    delta: float

    def to_dict(self) -> dict[str, float]:
        return asdict(self)

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        value, low, high = (figure(number, self.noise_std) for number in (self.value, self.low, self.high))
        return f"{value} ({100 * self.confidence:g}%: {low} to {high}) at ε = {self.epsilon:g}, δ = {self.delta:g}"


def private_count(
    rows: Any,
    epsilon: float,
    *,
    units: Any = None,
    unit_case: UnitCase = None,
    max_rows_per_unit: int = 1,
    mechanism: str = "laplace",
    delta: float | None = None,
    confidence: float = 0.95,
    ledger: LedgerLike = None,
) -> NoisedStatistic:
    """Release the number of rows. It is (ε, δ)-DP for adding or removing one unit.

    Args:
        rows: The rows, or a mask of them. False and missing ones are left out.
        epsilon: What the release costs each unit.
        units: The id of each row's unit. By default each row is a unit.
        unit_case: `"ignore"` or `"keep"`, where two ids differ only in letter case.
        max_rows_per_unit: The most rows that one unit counts for.
        mechanism: `"laplace"`, or `"gaussian"`.
        delta: For Gaussian noise. By default 1e-9.
        confidence: How likely the result's interval is to hold the true value.
        ledger: The dataset's ledger, which is charged before any noise is drawn.

    Returns:
        The noised count, with its interval.

    Example:
        ```python
        print(private_count(table["has_diabetes"], epsilon=0.5, units=table["patient"]))
        ```
    """
    limit = checked_budget(max_rows_per_unit, "max_rows_per_unit")
    if units is None and limit != 1:
        raise PrivacyError("`max_rows_per_unit` needs `units`, the id of each row's unit.")
    noise = DiscreteNoise.checked(mechanism, epsilon, delta, limit)
    counted = _counted(rows)
    total = np.minimum(np.bincount(_owners(units, unit_case, len(counted))[counted]), limit).sum()
    (count,), reach = _release(noise, [total], confidence, ledger, units, "count")
    return NoisedStatistic(
        count, count - reach, count + reach, noise.distribution.std, confidence, noise.epsilon, noise.delta
    )


def private_sum(
    values: Any,
    bounds: tuple[float, float],
    epsilon: float,
    *,
    units: Any = None,
    unit_case: UnitCase = None,
    mechanism: str = "laplace",
    delta: float | None = None,
    confidence: float = 0.95,
    ledger: LedgerLike = None,
) -> NoisedStatistic:
    """Release the sum of each unit's clipped total. It is (ε, δ)-DP for adding or removing one unit.

    Args:
        values: One number for each row.
        bounds: The least and the most that one unit's total counts for. Choose them without looking at the data.
        epsilon: What the release costs each unit. The other arguments are those of `private_count`.

    Returns:
        The noised sum, with its interval.

    Example:
        ```python
        print(private_sum(table["cost"], bounds=(0, 5000), epsilon=0.5, units=table["patient"]))
        ```
    """
    low, high = _checked_bounds(bounds)
    largest = max(-low, high)
    step = math.ldexp(1, math.frexp(largest)[1] - _GRID_BITS)  # a power of two, so that dividing by it is exact
    noise = DiscreteNoise.checked(mechanism, epsilon, delta, math.ceil(largest / step))
    totals, _ = _unit_totals(values, units, unit_case)
    steps = np.rint(np.clip(totals, low, high) / step).astype(np.int64)
    (total,), reach = _release(noise, [steps.sum()], confidence, ledger, units, f"sum within [{low:g}, {high:g}]")
    figures = (total, total - reach, total + reach, noise.distribution.std)
    value, lowest, highest, std = (number * step for number in figures)
    return NoisedStatistic(value, lowest, highest, std, confidence, noise.epsilon, noise.delta)


def private_average(
    values: Any,
    bounds: tuple[float, float],
    epsilon: float,
    *,
    units: Any = None,
    unit_case: UnitCase = None,
    mechanism: str = "laplace",
    delta: float | None = None,
    confidence: float = 0.95,
    ledger: LedgerLike = None,
) -> NoisedStatistic:
    """Release the average of each unit's clipped mean. It is (ε, δ)-DP for adding or removing one unit.

    Args:
        values: One number for each row.
        bounds: The least and the most that one unit's mean counts for. Choose them without looking at the data.
        epsilon: What the release costs each unit. The other arguments are those of `private_count`.

    Returns:
        The noised average, with its interval. Its `noise_std` is estimated from the release.

    Example:
        ```python
        print(private_average(table["age"], bounds=(0, 100), epsilon=0.5, units=table["patient"]))
        ```
    """
    low, high = _checked_bounds(bounds)
    noise = DiscreteNoise.checked(mechanism, epsilon, delta, 2**_GRID_BITS)
    totals, counts = _unit_totals(values, units, unit_case)
    fractions = (np.clip(totals / counts, low, high) - low) / (high - low)
    steps = np.rint(fractions * noise.sensitivity).astype(np.int64)
    # A unit's distances to the two bounds add up to their width, so both sums are released for the price of one. Their
    # ratio has half the variance of a noised sum over a noised count that share ε equally.
    distances = [steps.sum(), (noise.sensitivity - steps).sum()]
    (above_low, below_high), reach = _release(
        noise, distances, confidence, ledger, units, f"average in [{low:g}, {high:g}]"
    )

    # At the true fraction f, above_low − f·size is (1 − f)·X − f·Y for two draws, which is no wider than one draw.
    if (size := above_low + below_high) > 0:
        fraction, lowest, highest = (min(1, max(0, (above_low + shift) / size)) for shift in (0, -reach, reach))
        std = min(0.5, noise.distribution.std * math.hypot(fraction, 1 - fraction) / size)
    else:
        fraction, lowest, highest, std = 0.5, 0, 1, 0.5
    value, lowest, highest = (min(high, low + part * (high - low)) for part in (fraction, lowest, highest))
    return NoisedStatistic(value, lowest, highest, std * (high - low), confidence, noise.epsilon, noise.delta)


def _release(
    noise: DiscreteNoise, totals: Sequence[int], confidence: float, ledger: LedgerLike, units: Any, what: str
) -> tuple[list[int], int]:
    """The noised totals, and how far their intervals reach."""
    reach = margin(noise.distribution.tail, require_number("confidence", confidence, above=0, below=1))
    description = f"{what}, {noise.mechanism.title()} noise"
    unit = ROW if units is None else PERSON
    opened = noise.open_ledger(ledger, unit)
    return noise.release(np.array(totals, np.int64), opened, "statistic", description, unit), reach


def _checked_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if np.shape(bounds) != (2,):
        raise PrivacyError(f"`bounds` must be (low, high), chosen without looking at the data, but is {bounds!r}.")
    low = require_number("bounds[0]", bounds[0], at_least=-_LARGEST_BOUND)
    return low, require_number("bounds[1]", bounds[1], above=low + 1 / _LARGEST_BOUND, at_most=_LARGEST_BOUND)


def _counted(rows: Any) -> np.ndarray:
    """Row by row, so that one odd entry cannot turn a mask into a list of things to count."""
    if isinstance(rows, str) or not hasattr(rows, "__len__"):
        raise PrivacyError(f"`rows` must be the rows or a mask of them, but is a {type(rows).__name__}.")
    if hasattr(rows, "__array__") and len(getattr(rows, "shape", ())) < 2:
        rows = np.asarray(rows)
        if rows.dtype != object:
            return rows if rows.dtype == bool else ~pd.isna(rows)
    elif not isinstance(rows, list | tuple):
        return np.ones(len(rows), bool)
    cells = (row.item() if getattr(row, "ndim", None) == 0 else row for row in rows)
    return np.fromiter((cell is not False and not (is_scalar(cell) and pd.isna(cell)) for cell in cells), bool)


def _owners(units: Any, case: UnitCase, rows: int) -> np.ndarray:
    if units is None:
        return np.arange(rows)
    owners, _ = read_units(Column.of("", "units", units), case)
    if len(owners) != rows:
        raise PrivacyError("`units` must hold one id for each row, but its length differs.")
    return owners


def _unit_totals(values: Any, units: Any, case: UnitCase) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's sum and number of rows. A sum that overflows is infinite, never NaN, and gets clipped."""
    numbers = read_numbers(Column.of("", "values", values), ".")
    owners = _owners(units, case, len(numbers))
    return np.bincount(owners, numbers), np.bincount(owners)
