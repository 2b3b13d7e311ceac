"""Opacus' PRV accountant (Gopi, Lee and Wutschitz, arXiv 2106.02823). Importing it imports torch.

These are the steps of `opacus.accountants.PRVAccountant`, with its error terms. Taking them one by one lets the
domain stay fixed over a run, so that an epoch reuses what the ones before it composed.
"""

import functools
import math
import warnings

from opacus.accountants.analysis import prv

from lightning_dp.accounting.gaussian import Releases

_DELTA_ERROR_SHARE = 1e-3
_MOST_POINTS = 2**19
_WIDEST_DOMAIN = 100


def prv_epsilon(
    releases: tuple[Releases, ...], planned: tuple[Releases, ...], delta: float, error: float
) -> float | None:
    """An upper bound, on a domain that is safe for `planned` and so for any part of it. None if that is too large."""
    with warnings.catch_warnings():
        # A poor Rényi order only makes the domain wider than it has to be.
        warnings.filterwarnings("ignore", message="Optimal order is the")
        domain = _domain_for(planned, delta, error)
        if domain is None:
            return None
        try:
            *_, upper = _composed(releases, domain).compute_epsilon(delta, delta * _DELTA_ERROR_SHARE, error)
        except (RuntimeError, ValueError):  # how Opacus says that rounding would decide the answer
            return None
    return max(0.0, float(upper)) if math.isfinite(upper) else None


@functools.lru_cache(maxsize=64)
def _domain_for(planned: tuple[Releases, ...], delta: float, error: float) -> tuple[float, float] | None:
    """The reach and spacing of the domain."""
    if min(release.sigma for release in planned) < 0.1:
        return None
    delta_error = delta * _DELTA_ERROR_SHARE
    counts = [release.times for release in planned]
    variables = [prv.PoissonSubsampledGaussianPRV(rate, sigma) for sigma, rate, _ in planned]
    reach = prv.compute_safe_domain_size(variables, counts, eps_error=error, delta_error=delta_error)
    spacing = error / math.sqrt(sum(counts) * math.log(12 / delta_error) / 2)
    return (reach, spacing) if reach <= _WIDEST_DOMAIN and 2 * reach / spacing <= _MOST_POINTS else None


@functools.lru_cache(maxsize=40)
def _composed(releases: tuple[Releases, ...], domain: tuple[float, float]) -> prv.DiscretePRV:
    sigma, rate, times = releases[-1]
    last = prv.compose_heterogeneous([_single(sigma, rate, domain)], [times])
    return prv.compose_heterogeneous([_composed(releases[:-1], domain), last], [1, 1]) if releases[:-1] else last


@functools.lru_cache(maxsize=2)
def _single(sigma: float, rate: float, domain: tuple[float, float]) -> prv.DiscretePRV:
    reach, spacing = domain
    points = prv.Domain.create_aligned(-reach, reach, spacing)
    variable = prv.PoissonSubsampledGaussianPRV(rate, sigma)
    return prv.discretize(prv.TruncatedPrivacyRandomVariable(variable, points.t_min, points.t_max), points)
