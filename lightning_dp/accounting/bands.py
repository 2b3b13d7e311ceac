"""The design of banded correlated noise (Choquette-Choo et al., arXiv 2306.08153).

The noise is C⁻¹Z, for independent Z and a lower-triangular Toeplitz matrix C with b bands and columns of length at
most 1. A unit can join only every b-th step, so the columns that it touches do not overlap. The run is then as private
as ⌈T/b⌉ ordinary steps at the sample rate b·q, whatever the bands' weights. They bear on accuracy alone.
"""

import functools

import numpy as np
from scipy.optimize import minimize
from scipy.signal import lfilter

from lightning_dp.accounting.gaussian import Floats

# Past this, the best weights hardly change.
_LONGEST_DESIGN = 2**15


@functools.lru_cache(maxsize=16)
def band_weights(bands: int, steps: int) -> Floats:
    """The first column of C, of length 1, that gives the least `expected_error`."""
    orders = np.arange(1, bands)
    weights = np.cumprod([1.0, *(1 - 0.5 / orders)])  # the square root of summation, which is close
    if bands > 1:
        # A bound keeps C⁻¹ from blowing up in the line search.
        limits = [(1, 1)] + [(0, 1)] * (bands - 1)
        weights = minimize(_log_error, weights, (min(steps, _LONGEST_DESIGN),), "L-BFGS-B", True, bounds=limits).x
    return weights / np.linalg.norm(weights)


def expected_error(bands: int, steps: int) -> float:
    """The root mean square of the noise summed up to each step, which is what SGD's weights hold, at σ = 1."""
    return float(np.exp(_log_error(band_weights(bands, steps), min(steps, 2**20))[0] / 2))


def _log_error(weights: Floats, steps: int) -> tuple[float, Floats]:
    """The logarithm of the mean squared error once `weights` has length 1, and its gradient."""
    with np.errstate(all="ignore"):
        summed = lfilter([1.0], weights, np.ones(steps))
        weighted = summed * np.arange(steps, 0, -1) / steps
        error, length = weighted @ summed, weights @ weights
        back = lfilter([1.0], weights, weighted[::-1])[::-1]
        slopes = np.array([back[lag:] @ summed[: max(0, steps - lag)] for lag in range(len(weights))])
        gradient = 2 * (weights / length - slopes / error)
    return (float(np.log(error * length)), gradient) if np.isfinite(gradient).all() else (1e3, np.zeros_like(weights))
