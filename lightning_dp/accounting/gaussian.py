"""Closed forms for the Gaussian mechanism of sensitivity 1, on all the data or on a Poisson sample."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtr

Floats = NDArray[np.floating]


class Releases(NamedTuple):
    """Noisy sums, `times` of them, each over a fresh Poisson sample at `rate`, with noise multiplier `sigma`."""

    sigma: float
    rate: float
    times: int


def merged_sigma(releases: Iterable[Releases]) -> float:
    """Unsampled Gaussians compose exactly into one: their 1/σ² add (Dong, Roth and Su, arXiv 1905.02383)."""
    return math.fsum(times / sigma**2 for sigma, _, times in releases) ** -0.5


def delta(epsilon: Floats | float, sigma: float) -> Floats:
    """The exact δ(ε) without sampling (Balle and Wang, arXiv 1805.06530)."""
    shift = 0.5 / sigma
    return ndtr(shift - epsilon * sigma) - np.exp(np.minimum(0, epsilon + log_ndtr(-shift - epsilon * sigma)))


def delta_on_removal(epsilon: Floats, sigma: float, rate: float) -> Floats:
    """δ(ε) of the data with a unit against the data without it."""
    unsampled = _before_sampling(epsilon, rate)
    return np.where(np.isfinite(unsampled), rate * delta(unsampled, sigma), -np.expm1(np.minimum(epsilon, 0)))


def delta_on_addition(epsilon: Floats, sigma: float, rate: float) -> Floats:
    """δ(ε) of the data without a unit against the data with it."""
    unsampled = -_before_sampling(-epsilon, rate)
    weight = -np.expm1(epsilon + np.log1p(-rate))
    return np.where(np.isfinite(unsampled), weight * delta(unsampled, sigma), 0.0)


def privacy_loss(output: Floats, sigma: float, rate: float) -> Floats:
    """The log likelihood ratio of an output, to which the unit adds 1 if it is sampled."""
    return np.logaddexp(np.log1p(-rate), math.log(rate) + (output - 0.5) / sigma**2)


def smallest_epsilon(delta_at: Callable[[float], Floats | float], target: float) -> float:
    """Invert a falling δ(ε). The answer is always a point at which δ was seen to be within `target`."""
    if delta_at(0.0) <= target:
        return 0.0
    low, high = 0.0, 1.0
    while not delta_at(high) <= target:
        low, high = high, 2 * high
        if high == math.inf:
            return high
    while high - low > 1e-8 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if delta_at(middle) <= target else (middle, high)
    return high


def _before_sampling(epsilon: Floats, rate: float) -> Floats:
    """Solve e^ε = 1 − q + q·e^x for x, without overflow. Not finite where e^ε ≤ 1 − q."""
    return epsilon + np.log(-np.expm1(np.log1p(-rate) - epsilon)) - math.log(rate)
