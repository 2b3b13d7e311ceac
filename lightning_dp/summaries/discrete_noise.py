"""The one noisy release behind reports and statistics. OpenDP both draws the noise and vouches for its (ε, δ)."""

import functools
import math
import os
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from opendp import combinators, domains, measurements, metrics, mod

from lightning_dp.accounting.dataset_ledger import DatasetLedger
from lightning_dp.errors import PrivacyError, require_choice, require_number
from lightning_dp.summaries.distributions import DiscreteGaussian, DiscreteLaplace

DISTRIBUTIONS: dict[str, type[DiscreteLaplace] | type[DiscreteGaussian]] = {
    "laplace": DiscreteLaplace,
    "gaussian": DiscreteGaussian,
}
#: The number of units is private here, so δ cannot follow it. This is well below one in any table that can be read.
GAUSSIAN_DELTA = 1e-9
SMALLEST_EPSILON = 1e-6  # keeps the noise far inside 64 bits
_LARGEST_RHO = 100  # OpenDP's conversion to (ε, δ) overflows when there is next to no noise

LedgerLike: TypeAlias = str | os.PathLike[str] | DatasetLedger | None


@dataclass(frozen=True)
class DiscreteNoise:
    """(ε, δ)-DP for whole totals that one unit moves by at most `sensitivity` in L1 norm, and so also in L2 norm."""

    mechanism: str
    epsilon: float
    delta: float
    sensitivity: int

    @classmethod
    def checked(cls, mechanism: str, epsilon: float, delta: float | None, sensitivity: int) -> "DiscreteNoise":
        epsilon = require_number("epsilon", epsilon, at_least=SMALLEST_EPSILON)
        return cls(mechanism, epsilon, checked_delta(mechanism, delta), sensitivity)

    @functools.cached_property
    def distribution(self) -> DiscreteLaplace | DiscreteGaussian:
        return DISTRIBUTIONS[self.mechanism](_calibrated_scale(self))

    def release(
        self, totals: np.ndarray, ledger: DatasetLedger | None, kind: str, description: str, unit: str
    ) -> list[int]:
        """Charge the ledger, and only then add independent noise to every total."""
        measurement = _measurement(self.mechanism, self.distribution.scale)
        if ledger is not None:
            ledger.charge(self.epsilon, self.delta, kind=kind, description=description, unit=unit)
        return measurement(totals)

    def sample(self, count: int) -> np.ndarray:
        """Noise alone, which costs nothing."""
        return np.array(_measurement(self.mechanism, self.distribution.scale)(np.zeros(count, np.int64)))

    def open_ledger(self, ledger: LedgerLike, unit: str) -> DatasetLedger | None:
        """Refuse a release that cannot be paid for before any data is read."""
        if ledger is None:
            return None
        opened = ledger if isinstance(ledger, DatasetLedger) else DatasetLedger(ledger)
        opened.require(self.epsilon, self.delta, unit=unit)
        return opened


def checked_delta(mechanism: str, delta: float | None) -> float:
    require_choice("mechanism", mechanism, DISTRIBUTIONS)
    if mechanism == "gaussian":
        return GAUSSIAN_DELTA if delta is None else require_number("delta", delta, above=0, below=1)
    if delta:
        raise PrivacyError("Laplace noise has δ = 0. Leave `delta` out, or choose the `gaussian` mechanism.")
    return 0.0


def epsilon_of(mechanism: str, scale: float, sensitivity: int, delta: float) -> float:
    measurement = _measurement(mechanism, scale)
    if mechanism == "laplace":
        return measurement.map(sensitivity)
    if (rho := measurement.map(sensitivity)) > _LARGEST_RHO:
        return rho + 2 * math.sqrt(-rho * math.log(delta))  # Bun and Steinke's simpler bound, for ρ-zCDP
    return combinators.make_zCDP_to_approxDP(measurement).map(sensitivity).epsilon(delta)


@functools.lru_cache(maxsize=64)
def _calibrated_scale(noise: DiscreteNoise) -> float:
    def is_enough(scale: float) -> bool:
        return epsilon_of(noise.mechanism, scale, noise.sensitivity, noise.delta) <= noise.epsilon

    if noise.mechanism == "laplace":
        scale = noise.sensitivity / noise.epsilon
        while not is_enough(scale):  # the quotient may have been rounded down
            scale = math.nextafter(scale, math.inf)
        return scale
    # The search starts where the simpler bound, with ρ = sensitivity² / 2σ², gives ε.
    log = -math.log(noise.delta)
    low, high = 0.0, noise.sensitivity * (math.sqrt(log + noise.epsilon) + math.sqrt(log)) / noise.epsilon / 2**0.5
    while not is_enough(high):
        low, high = high, 2 * high
    while high - low > 1e-6 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _measurement(mechanism: str, scale: float) -> mod.Measurement:
    mod.enable_features("contrib")
    totals = domains.vector_domain(domains.atom_domain(T="i64"))
    if mechanism == "laplace":
        return measurements.make_laplace(totals, metrics.l1_distance(T="i64"), scale)
    return measurements.make_gaussian(totals, metrics.l2_distance(T="i64"), scale)
