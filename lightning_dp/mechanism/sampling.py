"""Poisson sampling: each unit joins a step independently, with probability q."""

import math

import numpy as np

from lightning_dp.mechanism.randomness import SecretRandom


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
