"""From the number of correct guesses to a lower bound on ε.

Each canary is in the data by a fair coin, and the attacker names a number of them, fixed beforehand, as included. The
privacy curves come straight from `dp_accounting`, so a fault in this package's accountants cannot hide itself here.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.special import expit
from scipy.stats import binom

from lightning_dp.accounting.gaussian import Floats

CONFIDENCE = 0.95

_RISK = 1 - CONFIDENCE
# Each ε gives one tangent to a trade-off curve. Leaving tangents out can only lower the bound.
_TANGENTS = np.arange(-2, 30, 0.05)
_LEVELS = 12
_SIGMA_RANGE = (0.05, 1e5)
_BISECTIONS = 13


@dataclass(frozen=True)
class Guesses:
    """Of `canaries`, `made` were named as included, and `correct` of those were."""

    canaries: int
    made: int
    correct: int


@dataclass(frozen=True)
class Mechanism:
    """What one canary faces: a Poisson sample at `rate` and Gaussian noise, once for each σ."""

    rate: float
    sigmas: Floats

    def losses(self, scale: float, rounded: Callable[[Floats], Floats]) -> pld.PrivacyLossDistribution:
        """With all noise times `scale`. The logarithm of a changing σ is `rounded` to a few levels."""
        least, width = self.sigmas.min(), np.ptp(np.log(self.sigmas)) / _LEVELS or 1.0
        levels = rounded(np.round(np.log(self.sigmas / least) / width, 6))
        sigmas = scale * least * np.exp(levels * width)
        spacing = _spacing(self.rate, sigmas)
        parts = (
            pld.from_gaussian_mechanism(
                sigma, sampling_prob=self.rate, value_discretization_interval=spacing, log_mass_truncation_bound=-35
            ).self_compose(times)
            for sigma, times in Counter(sigmas.tolist()).items()
        )
        return functools.reduce(pld.PrivacyLossDistribution.compose, parts)


def _spacing(rate: float, sigmas: Floats) -> float:
    """Fine beside one step's spread of losses, unless that would take too many points."""
    shifts = 1 / sigmas
    when_large, when_small = rate * (shifts**2 / 2 + shifts) ** 2, rate**2 * np.expm1(shifts**2)
    variances = np.minimum(when_large, when_small)
    widest = math.log1p(rate * math.expm1(shifts.max() * (shifts.max() / 2 + 8)))
    return max(0.1 * math.sqrt(variances.mean()), math.sqrt(variances.sum()) / 2**12, widest / 2**13)


def lower_bound(guesses: Guesses, mechanism: Mechanism, delta: float) -> float:
    """The ε of `mechanism` at the least noise that the guesses rule out. Any more noise is then ruled out too."""

    def is_ruled_out(scale: float) -> bool:
        return refutes(guesses, _TANGENTS, mechanism.losses(scale, np.floor).get_delta_for_epsilon(_TANGENTS))

    low, high = (sigma / mechanism.sigmas.min() for sigma in _SIGMA_RANGE)
    if not is_ruled_out(high):
        return 0.0
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_ruled_out(middle) else (middle, high)
    return float(mechanism.losses(high, np.ceil).get_epsilon_for_delta(delta))


def refutes(guesses: Guesses, epsilons: Floats, deltas: Floats) -> bool:
    """Whether a mechanism that meets every one of these (ε, δ) gives so many correct guesses under 5% of the time.

    This is the test of Mahloujifar et al. (arXiv 2410.22235), for guesses that all say "included". Let pᵢ be the
    chance of i correct guesses out of r. For a canary taken at random from m, the event "it is named, and at least
    j − 1 other guesses are correct" has chance (2/m)·Σ_{i≥j} i·pᵢ if it is included, and (2/m)·Σ_{i≥j−1} (r − i)·pᵢ if
    not. The trade-off curve limits the first by the second. So a chance of 5% at `correct` forces some chance of one
    fewer, and so on down. If these add up to more than 1, there is no such mechanism.
    """
    made, weight = guesses.made, 2 / guesses.canaries
    slopes = np.exp(-epsilons)
    hits, misses = (weight * _RISK * count for count in (guesses.correct, made - guesses.correct))
    for correct in reversed(range(guesses.correct)):
        forced = float(np.max((hits - deltas) * slopes)) - misses
        if forced <= 0 or hits + misses > weight * made:
            break
        hits, misses = hits + forced * correct / (made - correct), misses + forced
    return hits + misses > weight * made


def assumption_free_lower_bound(guesses: Guesses, delta: float) -> float:
    """The largest ε for which (ε, δ) alone is ruled out, by the test of Steinke et al. (arXiv 2305.08846)."""
    shortfalls = np.arange(1, guesses.correct + 1)

    def chance(epsilon: float) -> float:
        tails = binom.sf(guesses.correct - 1 - np.append(0, shortfalls), guesses.made, expit(epsilon))
        return tails[0] + 2 * guesses.canaries * delta * np.max((tails[1:] - tails[0]) / shortfalls, initial=0)

    low, high = 0.0, math.log(guesses.made) + 1
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if chance(middle) <= _RISK else (low, middle)
    return low
