"""The record of every release that a run has made. It only ever grows."""

import hashlib
import math
import os
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from lightning_dp.accounting.accountants import ACCOUNTANTS, Bound
from lightning_dp.accounting.budget import Budget, delta_for, rounded_up
from lightning_dp.accounting.calibration import single_release_sigma
from lightning_dp.accounting.checkpoint import journal_beside, stored_ledger
from lightning_dp.accounting.earlier_runs import EarlierRun, merged, refuse_other_units, spent_by
from lightning_dp.accounting.ledger_format import FORMAT, read_fields
from lightning_dp.accounting.own_accountant import accountant_name
from lightning_dp.accounting.plan import Plan, counted
from lightning_dp.accounting.plan_checks import refuse_means_by_row, refuse_new_requests, refuse_pairings
from lightning_dp.accounting.planning import MOST_BANDS, calibrated, continued, started, with_best_bands
from lightning_dp.accounting.receipts import Receipt
from lightning_dp.accounting.run import Run
from lightning_dp.accounting.schedule import Decay, Schedule, ScheduleFunction, tabulated
from lightning_dp.accounting.side_releases import (
    CLIP_NORM,
    MEAN,
    PREPROCESSING,
    TRIAL_SCORES,
    Mean,
    Request,
    Series,
    exposure_of,
    releases_of,
)
from lightning_dp.accounting.statement import PrivacyStatement
from lightning_dp.errors import PrivacyError, require_integer, require_number


def _random_id() -> str:
    return uuid.uuid4().hex  # from the OS, so `seed_everything` cannot make two runs look like one


class PrivacyReport(PrivacyStatement):
    """What a run has spent: the weights are (`epsilon`, `delta`)-DP for adding or removing one `unit`.

    Its `str` is a statement to publish beside the model, and `to_dict()` gives every field in plain types.

    Attributes:
        epsilon: An upper bound on the ε of everything released so far, earlier runs of these weights included.
        delta: The δ at which `epsilon` holds.
        planned_epsilon: The ε of the whole plan. It is the guarantee of a run that stops because of its results.
        unit: What is protected, such as "row" or "patient".
        caveats: The names of anything that weakens the guarantee, such as "unsafe_seed".
        risk: The most that a membership attack can achieve: `attack_accuracy`, `attack_true_positive_rate`, `gdp_mu`.

    Example:
        ```python
        print(PrivacyReport.from_checkpoint("last.ckpt"))
        ```
    """

    @staticmethod
    def from_checkpoint(path: str | os.PathLike[str]) -> "PrivacyReport":
        """Account again for the ledger in a checkpoint. No code from the file is run."""
        ledger = Ledger.from_dict(stored_ledger(path))
        if ledger.is_chosen and (later := journal_beside(path, ledger.run_id)):
            ledger.absorb(Ledger.from_dict(later))  # A resume may have gone further, and found nothing better.
        return ledger.report()


@dataclass
class Ledger:
    """Plans a run, refuses any release beyond the plan, and answers for the ε of those it has booked.

    Book a release before making it: a crash in between then overstates ε. `epsilon`, `delta` and
    `planned_epsilon` are this run's own. The `report` adds those of earlier runs.
    """

    run_id: str = field(default_factory=_random_id)
    steps: int = 0
    plan: Plan | None = None
    means: list[Mean] = field(default_factory=list)
    caveats: set[str] = field(default_factory=set)
    earlier_runs: list[EarlierRun] = field(default_factory=list)
    #: The largest ε that a plan of this run would have reached, among those that were begun and then replaced.
    replaced_epsilon: float = 0.0
    #: Whether these weights were picked, or the run was stopped, by looking at results.
    is_chosen: bool = False

    def __post_init__(self) -> None:
        #: How many releases of each series have had their receipt. A fit gets those that its own steps pay for.
        self._claimed: dict[str, int] | None = None

    def plan_training(
        self,
        *,
        units: int,
        unit: str,
        batch_size: int,
        steps_per_epoch: int,
        steps: int | None,
        noise_multiplier: float | None,
        decay: Decay | None,
        budget: Budget | None,
        accountant: str,
        bands: int | Literal["auto"] = 1,
        most_bands: int = MOST_BANDS,
        requests: Sequence[Request] = (),
        schedule: ScheduleFunction | None = None,
    ) -> Plan:
        """Allow up to `steps` further steps (None: no limit), as far as the budget goes.

        With no `noise_multiplier`, a new run calibrates one and a continued run keeps its own.
        """
        wanted = None if steps is None else self.steps + require_integer("steps", steps, at_least=0)
        steps_per_epoch = require_integer("steps_per_epoch", steps_per_epoch, at_least=1)
        if noise_multiplier is not None:
            noise_multiplier = require_number("noise_multiplier", noise_multiplier, at_least=0)
        stored, budget = self.plan if self.steps else None, budget or self._budget
        phased = budget.phased_epochs * steps_per_epoch if budget else 0
        refuse_pairings(noise_multiplier, bool(decay or schedule), bool(phased), bands)
        if stored and schedule and not stored.schedule.curve:
            raise PrivacyError("This run began with no `NoiseSchedule`. Leave it out, or start a new run.")
        length = self.steps if stored else phased or wanted
        curve = tabulated(schedule, length) if schedule and not stored else ()
        draft = Plan(
            units=require_integer("units", units, at_least=1),
            unit=unit,
            batch_size=require_integer("batch_size", batch_size, at_least=1),
            budget=budget,
            accountant=accountant,
            schedule=Schedule(noise_multiplier or 0.0, decay, steps_per_epoch, length, curve=curve),
            means=releases_of(self.means),
            exposure=exposure_of(self.means),
            first_step=self.steps,
            wanted_step=wanted,
            last_step=wanted,
            bands=(stored.bands if stored else 1) if bands == "auto" else require_integer("bands", bands, at_least=1),
        )
        refuse_other_units(draft.unit, self.earlier_runs)
        self._claimed = {series.request.name: series.paid_for(self.steps) for series in stored.series} if stored else {}
        if stored:
            refuse_new_requests(requests, stored)
            plan = continued(draft, stored, noise_multiplier)
            self.replaced_epsilon, self.plan = self._begun_epsilon(min(plan.delta, stored.delta)), plan
            return self.plan
        refuse_means_by_row(self.means, draft)
        self.caveats |= {"other_units" for mean in self.means if mean.units != draft.units}
        if noise_multiplier is None:
            draft = self._with_series(draft, requests, phased or wanted, None)
            self.plan = with_best_bands(draft, most_bands) if bands == "auto" else calibrated(draft)
        else:
            plan = started(draft)  # without the requests, to learn about how many releases there will be
            with_series = self._with_series(draft, requests, plan.last_step, noise_multiplier)
            self.plan = started(with_series) if requests else plan
        return self.plan

    def _with_series(self, draft: Plan, requests: Sequence[Request], steps: int | None, sigma: float | None) -> Plan:
        """Spread each request's share over the releases that `steps` steps will pay for."""
        if len({request.name for request in requests}) < len(requests):
            raise PrivacyError("Two private metrics have the same name. Give each its own.")
        epoch = draft.schedule.steps_per_epoch
        steps, series = max(1, 32 * epoch if steps is None else steps), []
        for request in sorted(requests, key=lambda request: request.name):
            terms: dict[str, Any] = {"units": draft.units, "budget": draft.budget, "accountant": draft.accountant}
            together = self.mean_noise_multiplier(share=request.budget_share, noise_multiplier=sigma, **terms)
            interval = min(request.every_n_epochs * epoch, steps)
            series.append(Series(request, together * math.sqrt(steps // interval), interval))
        return replace(draft, series=tuple(series))

    def book_step(self) -> Receipt:
        """Count one step. The receipt is the σ that it must use."""
        if self.plan is None:
            raise PrivacyError("No training has been planned, so no step can be taken. Train through `Trainer.fit`.")
        if self.plan.last_step is not None and self.steps >= self.plan.last_step:
            why = f"would overspend the budget of {self.plan.budget}" if self.plan.halts_early else "was not planned"
            raise PrivacyError(f"Step {self.steps + 1:,} {why}. To train on, call `fit` again with room for it.")
        self.steps += 1
        return Receipt(self.plan.schedule.sigma(self.steps - 1))

    def is_due(self, name: str) -> bool:
        """Whether the steps so far have paid for one more release of that request, such as a private metric's."""
        series = self._series(name)
        return (
            series is not None
            and self._claimed is not None
            and series.paid_for(self.steps) > self._claimed.get(name, 0)
        )

    def claim(self, name: str) -> Receipt:
        """The receipt for that release. No step is taken twice, so no release is made twice either."""
        series = self._series(name)
        if series is None or self._claimed is None or not self.is_due(name):
            raise PrivacyError(f"No release of `{name}` is paid for at step {self.steps:,}.")
        self._claimed[name] = series.paid_for(self.steps)
        return Receipt(series.sigma)

    def _series(self, name: str) -> Series | None:
        return next((series for series in self.plan.series if series.request.name == name), None) if self.plan else None

    def mean_noise_multiplier(
        self, *, share: float, units: int, budget: Budget | None, noise_multiplier: float | None, accountant: str
    ) -> float:
        """The σ of a private mean that takes `share` of the budget's μ² = 1/σ². Such shares add up to 1."""
        share = require_number("budget_share", share, above=0, at_most=1)
        units = require_integer("units", units, at_least=1)
        accountant = accountant_name(accountant)
        budget = budget or self._budget
        if budget is not None:
            whole = single_release_sigma(accountant, budget.spendable, delta_for(units, budget))
            if whole is None:
                raise PrivacyError(f"No noise keeps a private mean within the budget of {budget}. Raise `epsilon`.")
        elif noise_multiplier is not None:
            whole = require_number("noise_multiplier", noise_multiplier, at_least=0)
        else:
            raise PrivacyError(
                "A private mean takes a share of the budget, and there is none. "
                "Add the callback `PrivacyBudget(epsilon=...)`, or give `DPStrategy(noise_multiplier=...)`."
            )
        return whole / math.sqrt(share)

    def book_mean(
        self, sigma: float, *, units: int, budget: Budget | None, accountant: str, purpose: str = MEAN
    ) -> Receipt:
        """Count one private mean. The plan did not allow for it, so training must be planned again."""
        self.book_ahead(Mean(_random_id(), sigma, units, budget or self._budget, accountant, purpose))
        receipt = Receipt(sigma)
        receipt.exposure = self.means[-1].exposure
        return receipt

    def book_ahead(self, mean: Mean) -> None:
        """Count what is released before training, or refuse it."""
        budget, accountant = mean.budget, mean.accountant
        booked = replace(self, means=[*self.means, mean])
        if self.plan is not None:
            refuse_means_by_row(booked.means[-1:], self.plan)
        booked.plan = self.plan and replace(self.plan, budget=budget, accountant=accountant)
        booked._close_plan()
        if budget is not None and not booked.epsilon() <= budget.spendable:
            raise PrivacyError(
                f"This private mean would take ε to {rounded_up(booked.epsilon())}, over the budget of {budget}. "
                "Lower its `budget_share`, or raise `epsilon`."
            )
        self.means, self.plan, self.replaced_epsilon = booked.means, booked.plan, self._begun_epsilon(self.delta)

    def epsilon(self) -> float:
        """An upper bound on the ε of everything booked."""
        return self._spent().epsilon

    @property
    def delta(self) -> float:
        return self._run.delta

    @property
    def unit(self) -> str | None:
        """What ε protects. It is unknown until training is planned."""
        return self.plan.unit if self.plan else None

    def planned_epsilon(self) -> float:
        """The same, once the plan is carried out."""
        return self._planned().epsilon

    @property
    def has_released(self) -> bool:
        return bool(self.steps or self.means)

    def report(self) -> PrivacyReport:
        plan, spent = self.plan, self._spent()
        planned = max(self.planned_epsilon(), self.replaced_epsilon)
        earlier_epsilon, earlier_delta = spent_by(self.earlier_runs)
        own_delta = self.delta if self.has_released or plan or not self.earlier_runs else 0.0
        terms = plan or (self.means[-1] if self.means else None)
        return PrivacyReport(
            epsilon=earlier_epsilon + (planned if self.is_chosen else spent.epsilon),
            delta=earlier_delta + own_delta,
            steps=self.steps,
            sample_rate=plan.sample_rate if plan else 0.0,
            unit=self.unit or next((run.unit for run in self.earlier_runs if run.unit), "row"),
            units=terms.units if terms else 0,
            accountant=str(self._run.accountant),
            noise_multiplier=plan.schedule.first_sigma if plan else None,
            planned_epsilon=earlier_epsilon + planned,
            final_noise_multiplier=plan.schedule.sigma(max(0, self.steps - 1)) if plan else None,
            planned_steps=plan.last_step if plan else 0,
            private_means=sum(mean.purpose in PREPROCESSING for mean in self.means),
            clip_norm_estimates=sum(mean.purpose == CLIP_NORM for mean in self.means),
            metric_releases=sum(series.paid_for(self.steps) for series in plan.series) if plan else 0,
            phases=plan.schedule.phase(self.steps - 1) + 1 if plan else 1,
            bands=plan.bands if plan else 1,
            answered_by=spent.accountant,
            caveats=tuple(sorted(self.caveats)),
            earlier_runs=len(self.earlier_runs),
            earlier_epsilon=earlier_epsilon,
            tuning_trials=sum(mean.releases.times for mean in self.means if mean.purpose == TRIAL_SCORES),
            is_chosen=self.is_chosen,
            run=None if self.is_chosen and self.replaced_epsilon not in (0, self.planned_epsilon()) else self._run,
        )

    def inherit(self, other: "Ledger") -> None:
        """Go on from weights that `other` describes, on the same people. If it is this run, it counts only once."""
        runs = [*self.earlier_runs, *other.earlier_runs]
        is_own = other.run_id == self.run_id or (self.steps and other._name == self._name)
        if (other.plan or other.means) and not is_own:
            # The weights may be those of any step, picked by its results. Only a plan with no end has no such bound.
            planned = max(other.planned_epsilon(), other.replaced_epsilon)
            ran_without_end = other.plan and other.plan.last_step is None and other.steps > other.plan.first_step
            epsilon = other.epsilon() if ran_without_end and not other.is_chosen else planned
            runs.append(EarlierRun(other._name, epsilon, other.delta, other.unit))
        self.earlier_runs = merged(runs)
        self.caveats |= other.caveats

    def absorb(self, other: "Ledger") -> None:
        """Take in a checkpoint's ledger. Nothing that either has booked is forgotten."""
        if self.steps and other.steps and (self.run_id != other.run_id or self._mechanism != other._mechanism):
            raise PrivacyError(
                f"This strategy has taken {counted(self.steps, 'step')}, and the checkpoint holds "
                f"{counted(other.steps, 'step')} of a different run. One ledger cannot account for both. "
                "Load the checkpoint in a new Trainer with a new strategy."
            )
        if self.steps and other.steps and self.plan != other.plan:
            behind = self if other.steps > self.steps else other
            self.replaced_epsilon = max(self.replaced_epsilon, behind._begun_epsilon(behind.delta))
        if not self.steps or other.steps > self.steps:
            self.run_id, self.steps, self.plan = other.run_id, other.steps, other.plan
        self.replaced_epsilon = max(self.replaced_epsilon, other.replaced_epsilon)
        self.is_chosen |= other.is_chosen
        self.earlier_runs = [run for run in merged(self.earlier_runs + other.earlier_runs) if run.name != self.run_id]
        known = {mean.id for mean in self.means}
        self.means = self.means + [mean for mean in other.means if mean.id not in known]
        self.caveats |= other.caveats
        if self.plan is not None and self.plan.means != releases_of(self.means):
            self.replaced_epsilon = self._begun_epsilon(self.delta)
            self._close_plan()

    def to_dict(self) -> dict[str, Any]:
        """Plain Python types only, so that a checkpoint loads with `weights_only=True`."""
        state = asdict(self, dict_factory=lambda items: {k: str(v) if isinstance(v, str) else v for k, v in items})
        state = FORMAT.stamp(state | {"caveats": sorted(self.caveats)})
        if self.plan is not None:
            del state["plan"]["means"], state["plan"]["exposure"]  # always those of the ledger
        return state

    @classmethod
    def from_dict(cls, state: Any) -> Self:
        return cls(**read_fields(state))

    def _spent(self) -> Bound:
        spent = self._run.spent(self.steps)
        # Part of a run costs no more than all of it. So rounding cannot lift an earlier step over the budget.
        return spent if self.plan is None or self.plan.budget is None else min(spent, self._planned())

    def _planned(self) -> Bound:
        last_step = self.plan.last_step if self.plan else 0
        if last_step is None:
            return Bound(math.inf, self._run.accountant)
        return self._run.spent(max(last_step, self.steps))

    def _begun_epsilon(self, delta: float) -> float:
        """What `replaced_epsilon` becomes if the plan is replaced now. One that took no step showed nothing."""
        if self.plan is None or self.steps == self.plan.first_step:
            return self.replaced_epsilon
        if self.plan.last_step is None:
            return math.inf
        return max(self.replaced_epsilon, replace(self._run, delta=delta).spent(self.plan.last_step).epsilon)

    @property
    def _name(self) -> str:
        """A seeded run repeats itself, so it is known by its plan and its past, and not by a random id."""
        if "unsafe_seed" not in self.caveats:
            return self.run_id
        return hashlib.sha256(repr((self._mechanism, self.earlier_runs)).encode()).hexdigest()[:32]

    def _close_plan(self) -> None:
        if self.plan is not None:
            now = self.steps
            plan = replace(self.plan, means=releases_of(self.means), exposure=exposure_of(self.means))
            self.plan = replace(plan, first_step=now, wanted_step=now, last_step=now)

    @property
    def _run(self) -> Run:
        if self.plan is not None:
            return self.plan.run
        if not self.means:
            return Run(ACCOUNTANTS[0], delta_for(1, None))
        latest = self.means[-1]
        delta = delta_for(latest.units, latest.budget)
        return Run(latest.accountant, delta, releases_of(self.means), exposure=exposure_of(self.means))

    @property
    def _budget(self) -> Budget | None:
        """The budget last given. Leaving it out later does not lift it."""
        if self.plan is not None:
            return self.plan.budget
        return self.means[-1].budget if self.means else None

    @property
    def _mechanism(self) -> object:
        return self.plan and self.plan.mechanism
