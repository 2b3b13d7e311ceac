"""Refuses settings and releases that one plan cannot account for together."""

from collections.abc import Sequence

from lightning_dp.accounting.plan import CHANGING_SIGMA, Plan
from lightning_dp.accounting.side_releases import SELECTION, Mean, Request
from lightning_dp.errors import PrivacyError


def refuse_pairings(noise_multiplier: float | None, varies: bool, phased: bool, bands: int | str) -> None:
    if bands != 1 and (varies or phased):
        raise PrivacyError(CHANGING_SIGMA)
    if noise_multiplier is not None and phased:
        raise PrivacyError("With `phases` or `total_epochs`, σ is calibrated to ε. Leave `noise_multiplier` out.")
    if noise_multiplier is not None and bands == "auto":
        raise PrivacyError(
            '`bands="auto"` compares designs at equal ε, and each needs another σ for that. Leave `noise_multiplier` '
            "out and give a `PrivacyBudget`, or give a number of bands."
        )


def refuse_means_by_row(means: Sequence[Mean], plan: Plan) -> None:
    """With rows as units, the surplus of a mean may be held-out rows. A selection could print one record's word."""
    counts = (mean.units for mean in means if plan.unit != "row" or mean.purpose == SELECTION)
    if (most := max(counts, default=0)) > plan.units:
        raise PrivacyError(
            f"Private preprocessing was given {most:,} vectors, but training protects {plan.units:,} units. One "
            f"{plan.unit} with several vectors would lose far more than ε. Give it one for each {plan.unit} of the "
            "training set, such as an average or a list of words, or give an estimator `units=`, under a new strategy."
        )


def refuse_new_requests(requests: Sequence[Request], stored: Plan) -> None:
    for request in set(requests) - {series.request for series in stored.series}:
        raise PrivacyError(
            f"The private metric `{request.name}` is new to this run, or has another `budget_share` or schedule. Its "
            "cost had to be planned before step 1. Restore the old settings, or start a new run from the weights."
        )
