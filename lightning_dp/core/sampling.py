"""Poisson sampling: each unit joins a step independently, with probability q."""

import math

import numpy as np

from lightning_dp.core.randomness import SecretRandom


def poisson_sample(units: int, rate: float, random: SecretRandom) -> np.ndarray:
    """The sampled positions, in order. The gaps between them are geometric, so the cost follows the batch."""
    if rate >= 1:
        return np.arange(units)
    expected = units * rate
    runs, last = [], -1
    while last < units:
        gaps = np.log(random.uniform(int(expected + 3 * math.sqrt(expected)) + 2)) / math.log1p(-rate)
        runs.append(last + np.cumsum(gaps.astype(np.int64) + 1))
        last = runs[-1][-1]
    positions = np.concatenate(runs)
    return positions[: np.searchsorted(positions, units)]


class Sampler:
    """Who joins each step of a fit. Every unit does so at `rate`, on average.

    With several bands this is cyclic Poisson sampling: step t draws from group t mod `bands` only, at `bands` times
    the rate. Each unit's group is secret and drawn independently, so that it does not depend on who else is there.
    """

    def __init__(self, units: int, rate: float, random: SecretRandom, bands: int = 1) -> None:
        self.random, self._units, self._rate = random, units, rate * bands
        self._groups: list[np.ndarray] = []
        if bands > 1:
            drawn = np.ceil(random.uniform(units) * bands)
            self._groups = [np.flatnonzero(drawn == group) for group in range(1, bands + 1)]

    def sample(self, step: int) -> np.ndarray:
        if not self._groups:
            return poisson_sample(self._units, self._rate, self.random)
        group = self._groups[step % len(self._groups)]
        return group[poisson_sample(len(group), self._rate, self.random)]
