"""The spread and the tails of whole-number noise. These describe a release, and play no part in its privacy."""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

#: Above this σ, a discrete Gaussian's tails are the normal's, with a continuity correction, to within 1e-5.
_AS_GOOD_AS_NORMAL = 50


@dataclass(frozen=True)
class DiscreteLaplace:
    """P(k) ∝ exp(−|k| / scale)."""

    scale: float

    @classmethod
    def with_std(cls, std: float) -> "DiscreteLaplace":
        return cls(0.5 / math.asinh(1 / (math.sqrt(2) * std)))

    @property
    def std(self) -> float:
        return math.sqrt(2 * self._decay(1)) / -math.expm1(-1 / self.scale)

    def tail(self, beyond: int) -> float:
        """P(|X| > beyond)."""
        return 2 * self._decay(beyond + 1) / (1 + self._decay(1))

    def difference_tail(self, beyond: int) -> float:
        """P(|X − Y| > beyond), for two independent draws."""
        ratio, first = self._decay(1), beyond + 1
        terms = -math.expm1(-1 / self.scale) * first + (1 + ratio**2) / (1 + ratio) + ratio
        return 2 * self._decay(first) * terms / (1 + ratio) ** 2

    def _decay(self, steps: int) -> float:
        return math.exp(-steps / self.scale)


@dataclass(frozen=True)
class DiscreteGaussian:
    """P(k) ∝ exp(−k² / (2 scale²))."""

    scale: float

    @classmethod
    def with_std(cls, std: float) -> "DiscreteGaussian":
        if std >= 1:
            return cls(std)
        steps = 2**20
        return cls(bisect.bisect(range(1, steps), std, key=lambda step: cls(step / steps).std) / steps)

    @property
    def std(self) -> float:
        if self.scale > _AS_GOOD_AS_NORMAL:
            return self.scale
        return math.sqrt(self._chances @ self._support**2)

    def tail(self, beyond: int) -> float:
        if self.scale > _AS_GOOD_AS_NORMAL:
            return math.erfc((beyond + 0.5) / (math.sqrt(2) * self.scale))
        return _mass_beyond(self._chances, beyond)

    def difference_tail(self, beyond: int) -> float:
        if self.scale > _AS_GOOD_AS_NORMAL:
            return math.erfc((beyond + 0.5) / (2 * self.scale))
        return _mass_beyond(np.convolve(self._chances, self._chances), beyond)

    @functools.cached_property
    def _support(self) -> np.ndarray:
        reach = math.ceil(12 * self.scale)
        return np.arange(-reach, reach + 1)

    @functools.cached_property
    def _chances(self) -> np.ndarray:
        weights = np.exp(-0.5 * (self._support / self.scale) ** 2)
        return weights / weights.sum()


def margin(tail: Callable[[int], float], confidence: float) -> int:
    """The smallest whole number that the noise stays within, with at least this probability."""
    return bisect.bisect_left(range(2**62), True, key=lambda beyond: tail(beyond) <= 1 - confidence)


def _mass_beyond(chances: np.ndarray, beyond: int) -> float:
    return 2 * float(chances[len(chances) // 2 + 1 + beyond :].sum())
