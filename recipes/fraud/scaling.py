"""Finds each column's centre and spread with no bounds to start from, through noised means alone.

Floats are ordered as their bit patterns are, so a search over those 64 bits covers every scale and offset. Each round
settles three bits of every column's median, by asking what share of the values lies above each of seven thresholds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

#: Takes one vector for each unit, and a bound on their length. Returns their mean.
BoundedMean = Callable[[torch.Tensor, float], torch.Tensor]

BITS = 3
CENTRE_ROUNDS = 15  # These settle the sign, the exponent and ten significant digits.
SPREAD_ROUNDS = 5  # These settle the spread to within an eighth.
ROUNDS = CENTRE_ROUNDS + SPREAD_ROUNDS
RESOLUTION = 2.0 ** (13 - BITS * CENTRE_ROUNDS)
SIGN_BIT = np.uint64(1 << 63)
LARGEST = 1e300
MAX_SPREADS = 100.0


@dataclass(frozen=True)
class Scaling:
    """The median of each column, and the median distance from it."""

    centre: list[float]
    spread: list[float]

    @classmethod
    def estimate(cls, values: np.ndarray, mean: BoundedMean) -> "Scaling":
        """`values` has a row for each unit, and may hold NaN. It is read only through `ROUNDS` calls of `mean`."""
        centre = _median(values, CENTRE_ROUNDS, mean)
        distances = np.abs(values.clip(-LARGEST, LARGEST) - centre)
        # In a column that is mostly one value, such as zero, the spread is that of the other values.
        distances[distances <= RESOLUTION * np.abs(centre)] = np.nan
        spread = np.abs(_median(distances, SPREAD_ROUNDS, mean)).clip(min=1 / LARGEST)
        return cls(centre.tolist(), spread.tolist())

    def apply(self, values: np.ndarray) -> torch.Tensor:
        """Distances from the centre in spreads, and zero for NaN. Only now is fp32 enough."""
        with np.errstate(over="ignore"):
            scaled = (values - np.array(self.centre)) / np.array(self.spread)
        return torch.from_numpy(scaled).nan_to_num_(0).clamp_(-MAX_SPREADS, MAX_SPREADS).float()


def default_budget_share(units: int, columns: int) -> float:
    """The noise on a vote goes as √(columns / share) / units. This holds it level, within limits."""
    return min(max(columns * (250 / units) ** 2, 0.03), 0.3)


def _median(values: np.ndarray, rounds: int, mean: BoundedMean) -> np.ndarray:
    ranks, present = _to_ranks(values), (~np.isnan(values)).astype(np.int8)
    columns, thresholds = values.shape[1], np.arange(1, 2**BITS, dtype=np.uint64)
    low = np.zeros(columns, np.uint64)
    for done in range(1, rounds + 1):
        step = np.uint64(1 << (64 - BITS * done))
        above = ranks[:, :, None] >= low[:, None] + step * thresholds
        votes = (2 * above.view(np.int8) - 1) * present[:, :, None]
        balance = mean(torch.from_numpy(votes), math.sqrt(columns * len(thresholds))).numpy()
        # The balance turns negative at the median. The peak of its running sum finds that turn despite the noise.
        low += step * np.pad(balance, ((0, 0), (1, 0))).cumsum(axis=1).argmax(axis=1).astype(np.uint64)
    return np.nan_to_num(_from_ranks(low)).clip(-LARGEST, LARGEST)


def _to_ranks(values: np.ndarray) -> np.ndarray:
    magnitude = np.abs(values).view(np.uint64)
    return np.where(values < 0, SIGN_BIT - magnitude, SIGN_BIT + magnitude)


def _from_ranks(ranks: np.ndarray) -> np.ndarray:
    return np.where(ranks < SIGN_BIT, (SIGN_BIT - ranks) | SIGN_BIT, ranks - SIGN_BIT).view(np.float64)
