"""The cruder ways of counting that a plan is set beside."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_dp.accounting import Schedule, gaussian
from lightning_dp.accounting.run import Run


class RuleOfThumb(NamedTuple):
    """The σ of q·√(T·ln(1/δ))/ε, that over the planned σ, and the ε that it would really cost."""

    noise_multiplier: float
    ratio: float
    epsilon: float


def rule_of_thumb(sample_rate: float, steps: int, epsilon: float, delta: float, planned_sigma: float) -> RuleOfThumb:
    sigma = sample_rate * math.sqrt(steps * math.log(1 / delta)) / epsilon
    run = Run("pld", delta, schedule=Schedule(sigma), sample_rate=sample_rate, horizon=steps)
    return RuleOfThumb(sigma, sigma / planned_sigma, run.spent(steps).epsilon)


def plain_sum(releases: Sequence[gaussian.Releases], delta: float) -> float:
    """Basic composition: each release gets an equal share of δ, and their exact ε at that share add up."""
    share = delta / sum(release.times for release in releases)

    def alone(sigma: float, rate: float) -> float:
        if sigma < 1e-50:
            return math.inf
        unsampled = gaussian.smallest_epsilon(lambda epsilon: gaussian.delta(epsilon, sigma), share / rate)
        return unsampled + math.log(rate + (1 - rate) * math.exp(-unsampled))  # log(1 + q·(e^ε − 1)), without overflow

    with np.errstate(all="ignore"):
        return math.fsum(times * alone(sigma, rate) for sigma, rate, times in releases)
