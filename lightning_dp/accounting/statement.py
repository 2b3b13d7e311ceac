"""The guarantee of a run, as numbers and in words."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from lightning_dp.accounting.budget import rounded_up
from lightning_dp.accounting.membership import MembershipBound, Risk
from lightning_dp.accounting.plan import counted, describe_change
from lightning_dp.accounting.run import Run

_ACCOUNTANTS = {
    "pld": "PLD (privacy loss distributions)",
    "rdp": "RDP (Rényi differential privacy)",
    "prv": "PRV (privacy random variables)",
}
_HELD_OUT = "validation and test data, and metrics computed on them"
_CAVEATS = {
    "raw_metrics": "Raw training metrics were logged. They carry no noise, and ε does not cover them.",
    "unsafe_seed": (
        "The noise and the batches came from `unsafe_seed`. Anyone who knows or guesses the seed can subtract the "
        "noise, and the guarantee does not hold against them."
    ),
    "overlapping_windows": (
        "Neighbouring rows are overlapping windows of one series. ε is that of one window. A single measurement lies "
        "in many windows, and a person's series in more, so they are protected far less."
    ),
    "fitted_preprocessing": (
        "The model or its data holds a fitted scaler or encoder. Unless that was fitted on public data, it shows "
        "statistics of the training set with no noise, it lets one record change every other's gradient, and ε does "
        "not hold."
    ),
    "failed_trial": (
        "A trial of the search ended in an error, and the search went on without it. If a record caused the error, the "
        "choice of settings can show that, and ε does not cover it."
    ),
    "other_units": (
        "Private preprocessing was given more or fewer units than were trained on. Their exact number is stored, and ε "
        "does not cover it. A unit that gave several of them is protected less. Give it each unit of the training set "
        "once, with NaN for those to leave out."
    ),
    "unaccounted_start": (
        "Training began from weights that were trained without privacy, or have no privacy ledger. ε does not cover "
        "what they had already learned."
    ),
}


@dataclass(frozen=True)
class PrivacyStatement:
    """The fields and the wording of a `PrivacyReport`. It computes only the risk, and that when it is first read."""

    epsilon: float
    delta: float
    steps: int
    sample_rate: float
    unit: str
    units: int
    accountant: str
    noise_multiplier: float | None  # the first σ; None until training is planned
    planned_epsilon: float  # the guarantee of a run that stops early because of its results
    final_noise_multiplier: float | None
    planned_steps: int | None  # None for a run with no end
    private_means: int
    clip_norm_estimates: int
    metric_releases: int
    phases: int  # those begun
    bands: int
    answered_by: str  # `accountant`, or its stand-in where it could not answer
    caveats: tuple[str, ...]
    earlier_runs: int = 0  # those that the weights went through before, on the same people
    earlier_epsilon: float = 0.0  # their part of `epsilon` and `planned_epsilon`
    tuning_trials: int = 0  # those of the search that chose this run's settings
    is_chosen: bool = False  # picked or stopped by looking at results, so `epsilon` is `planned_epsilon`
    #: The releases behind the privacy curve. None if another plan, whose curve is not kept, bears on a chosen stop.
    run: Run | None = field(default=None, repr=False, compare=False)

    @cached_property
    def membership(self) -> MembershipBound:
        """What any membership attack can achieve, against all that `epsilon` covers."""
        steps = max(self.steps, self.planned_steps or 0) if self.is_chosen else self.steps
        return MembershipBound.of_run(self.epsilon, self.delta, self.run, steps)

    @property
    def risk(self) -> Risk:
        return self.membership.risk

    def to_dict(self) -> dict[str, Any]:
        """Flat: every value is a number, a string or None."""
        plain = {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
        return plain | self.risk._asdict() | {"caveats": ", ".join(self.caveats), "is_chosen": int(self.is_chosen)}

    @property
    def headline(self) -> str:
        if not (
            self.steps or self.private_means or self.clip_norm_estimates or self.earlier_runs or self.tuning_trials
        ):
            return "Nothing has been released yet: ε = 0."
        if self.epsilon == math.inf:
            is_endless = self.is_chosen and self.noise_multiplier
            cause = "results decided when to stop, with no limit" if is_endless else "a release had no noise"
            return f"No privacy guarantee: ε = ∞, because {cause}."
        return f"Differentially private with ε = {rounded_up(self.epsilon)}, δ = {self.delta:.6g}."

    def __str__(self) -> str:
        lines = (
            textwrap.fill(text, 110, initial_indent=f"  {label + ':':<15}", subsequent_indent=" " * 17)
            for label, text in self.terms()
        )
        return "\n".join((self.headline, *lines))

    def terms(self) -> Iterator[tuple[str, str]]:
        """The label and the text of each line under the headline."""
        unit = f"one {self.unit}, of {self.units:,}." if self.units else f"one {self.unit}."
        yield "Unit", unit + (" A person with many rows is protected less." if self.unit == "row" else "")
        yield "Adjacency", f"neighbouring datasets differ by adding or removing one {self.unit}."
        if self.noise_multiplier is not None:
            yield "Training", self._training(self.noise_multiplier, self.final_noise_multiplier or 0.0)
        releases = counted(self.private_means, "noised release")
        before = [f"{releases} of statistics, such as means, scales or categories"] if self.private_means else []
        before += ["a private estimate of the clip norm"] if self.clip_norm_estimates else []
        if before:
            yield "Preprocessing", f"{', and '.join(before)}, included in ε."
        if self.tuning_trials:
            yield "Tuning", f"{self.tuning_trials} trials, their noised scores and the choice, included in ε."
        if self.metric_releases:
            yield "Metrics", f"{counted(self.metric_releases, 'noised release')} of private metrics, included in ε."
        if self.earlier_runs:
            runs, epsilon = counted(self.earlier_runs, "run"), rounded_up(self.earlier_epsilon)
            yield "Earlier", f"{runs} of these weights on the same people, at ε = {epsilon}, included in ε and δ."
        asked = self.accountant.upper() if self.accountant in _ACCOUNTANTS else f"the {self.accountant}"
        stand_in = "" if self.answered_by == self.accountant else f", as {asked} could not answer"
        method = _ACCOUNTANTS.get(self.answered_by, f"The {self.answered_by}, checked against PLD")
        yield "Accountant", f"{method}{stand_in}. ε is an upper bound."
        if 0 < self.epsilon < math.inf:
            yield "Risk", self.risk.describe(self.unit)
        if self.is_chosen:
            yield "Selection", "these weights were chosen by looking at results, so ε is that of the whole plan."
        elif self.steps and self.planned_epsilon > self.epsilon:
            planned = "no last step" if self.planned_steps is None else counted(self.planned_steps, "step")
            yield (
                "Early stop",
                f"the plan had {planned}. If you stopped the run or picked these weights because of its results, "
                f"the guarantee is the planned ε = {rounded_up(self.planned_epsilon)}.",
            )
        if self.units and self.delta >= 1 / self.units:
            yield (
                "Caveat",
                f"δ is at least 1/N = {1 / self.units:.3g}. Publishing each {self.unit} outright with probability δ "
                "would meet this guarantee too. Choose a δ well below 1/N.",
            )
        for caveat in self.caveats:
            yield "Caveat", _CAVEATS.get(caveat, caveat)
        yield (
            "Not covered",
            f"{'other metrics on validation and test data' if self.metric_releases else _HELD_OUT}; "
            f"{'other ' if self.private_means else ''}preprocessing fitted on the data, such as a scale or vocabulary; "
            f"{'' if self.tuning_trials else 'hyperparameter tuning and '}other runs on the same data; pretraining "
            "data; the number of units N, which is treated as public.",
        )

    def _training(self, first: float, last: float) -> str:
        sampling = f"{'cyclic ' if self.bands > 1 else ''}Poisson sampling at q = {self.sample_rate:.4g}"
        noise = f"Gaussian noise of σ = {first:.4g}{describe_change(first, last, self.phases)}"
        correlation = f", correlated in {self.bands} bands" if self.bands > 1 else ""
        return f"{counted(self.steps, 'step')}, with {sampling} and {noise}{correlation}."
