"""From releases to ε. Every answer is an upper bound, so one accountant can stand in where another cannot answer."""

import functools
import math
from typing import NamedTuple

import numpy as np

from lightning_dp.accounting import gaussian
from lightning_dp.accounting.gaussian import Releases

ACCOUNTANTS = ("pld", "rdp", "prv")
PRV_ERROR = 0.01  # what PRV adds to its estimate of ε to make it a bound; Opacus' default

# Outside these, 1/σ² overflows or vanishes in rounding. Both are applied by rounding σ down.
_NO_NOISE = 1e-50
_MOST_NOISE = 1e6


class Bound(NamedTuple):
    epsilon: float
    accountant: str


@functools.lru_cache(maxsize=256)
def bound(accountant: str, releases: tuple[Releases, ...], planned: tuple[Releases, ...], delta: float) -> Bound | None:
    """The ε of `releases`, or None if this accountant cannot answer. RDP always can.

    `planned` is a run that begins with `releases`. It sets the resolution, so that a run's epochs share their work.
    """
    if not releases:
        return Bound(0.0, accountant)
    if min(release.sigma for release in releases) < _NO_NOISE:
        return Bound(math.inf, accountant)
    releases, planned = _capped(releases), _capped(planned)

    epsilon: float | None
    with np.errstate(all="ignore"):  # log(0) and its like mark the ends of a range, and are handled there
        if accountant != "rdp" and all(release.rate == 1 for release in releases):
            sigma = gaussian.merged_sigma(releases)
            epsilon = gaussian.smallest_epsilon(lambda epsilon: gaussian.delta(epsilon, sigma), delta)
        elif accountant == "prv":
            from lightning_dp.accounting.prv import prv_epsilon

            epsilon = prv_epsilon(releases, planned, delta, PRV_ERROR)
        else:
            from lightning_dp.accounting.pld_rdp import pld_epsilon, rdp_epsilon

            epsilon = pld_epsilon(releases, planned, delta) if accountant == "pld" else rdp_epsilon(releases, delta)
    return None if epsilon is None else Bound(epsilon, accountant)


def _capped(releases: tuple[Releases, ...]) -> tuple[Releases, ...]:
    return tuple(Releases(min(max(sigma, _NO_NOISE / 2), _MOST_NOISE), rate, times) for sigma, rate, times in releases)
