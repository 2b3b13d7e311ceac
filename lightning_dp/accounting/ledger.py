"""The record of every release that a run has made. It only ever grows."""

import math
import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from lightning_dp.accounting.accountants import ACCOUNTANTS, Bound
from lightning_dp.accounting.budget import Budget, delta_for, rounded_up
from lightning_dp.accounting.calibration import single_release_sigma
from lightning_dp.accounting.plan import Plan, calibrated, continued, counted, started
from lightning_dp.accounting.report import PrivacyReport
from lightning_dp.accounting.run import Run
from lightning_dp.accounting.schedule import Decay, Schedule
from lightning_dp.errors import PrivacyError, require_choice, require_integer, require_number

FORMAT_VERSION = 1


def _random_id() -> str:
    return uuid.uuid4().hex  # from the OS, so `seed_everything` cannot make two runs look like one


@dataclass(frozen=True)
class Mean:
    """One unsampled Gaussian release, and the terms on which it is reported until there is a plan."""

    id: str
    sigma: float
    units: int
    budget: Budget | None
    accountant: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigma", require_number("sigma", self.sigma, at_least=0))
        object.__setattr__(self, "units", require_integer("units", self.units, at_least=1))
        require_choice("accountant", self.accountant, ACCOUNTANTS)


@dataclass
class Ledger:
    """Plans a run, refuses any release beyond the plan, and answers for the ε of those it has booked.

    Book a release before making it: a crash in between then overstates ε.
    """

    run_id: str = field(default_factory=_random_id)
    steps: int = 0
    plan: Plan | None = None
    means: list[Mean] = field(default_factory=list)
    caveats: set[str] = field(default_factory=set)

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
    ) -> Plan:
        """Allow up to `steps` further steps (None: no limit), as far as the budget goes.

        With no `noise_multiplier`, a new run calibrates one and a continued run keeps its own.
        """
        wanted = None if steps is None else self.steps + require_integer("steps", steps, at_least=0)
        if noise_multiplier is not None:
            noise_multiplier = require_number("noise_multiplier", noise_multiplier, at_least=0)
        stored = self.plan if self.steps else None
        draft = Plan(
            units=require_integer("units", units, at_least=1),
            unit=unit,
            batch_size=require_integer("batch_size", batch_size, at_least=1),
            budget=budget or self._budget,
            accountant=accountant,
            schedule=Schedule(
                noise_multiplier or 0.0,
                decay,
                require_integer("steps_per_epoch", steps_per_epoch, at_least=1),
                planned_steps=self.steps if stored else wanted,
            ),
            means=self._mean_sigmas,
            first_step=self.steps,
            wanted_step=wanted,
            last_step=wanted,
        )
        if stored:
            self.plan = continued(draft, stored, noise_multiplier)
        else:
            self.plan = calibrated(draft) if noise_multiplier is None else started(draft)
        return self.plan

    def book_step(self) -> float:
        """Count one step, and return the σ that it must use."""
        if self.plan is None:
            raise PrivacyError("No training has been planned, so no step can be taken. Train through `Trainer.fit`.")
        if self.plan.last_step is not None and self.steps >= self.plan.last_step:
            why = f"would overspend the budget of {self.plan.budget}" if self.plan.halts_early else "was not planned"
            raise PrivacyError(f"Step {self.steps + 1:,} {why}. To train on, call `fit` again with room for it.")
        self.steps += 1
        return self.plan.schedule.sigma(self.steps - 1)

    def mean_noise_multiplier(
        self, *, share: float, units: int, budget: Budget | None, noise_multiplier: float | None, accountant: str
    ) -> float:
        """The σ of a private mean that takes `share` of the budget's μ² = 1/σ². Such shares add up to 1."""
        share = require_number("budget_share", share, above=0, at_most=1)
        units = require_integer("units", units, at_least=1)
        require_choice("accountant", accountant, ACCOUNTANTS)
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

    def book_mean(self, sigma: float, *, units: int, budget: Budget | None, accountant: str) -> None:
        """Count one private mean. The plan did not allow for it, so training must be planned again."""
        budget = budget or self._budget
        booked = replace(self, means=[*self.means, Mean(_random_id(), sigma, units, budget, accountant)])
        booked.plan = self.plan and replace(self.plan, budget=budget, accountant=accountant)
        booked._close_plan()
        if budget is not None and not booked.epsilon() <= budget.spendable:
            raise PrivacyError(
                f"This private mean would take ε to {rounded_up(booked.epsilon())}, over the budget of {budget}. "
                "Lower its `budget_share`, or raise `epsilon`."
            )
        self.means, self.plan = booked.means, booked.plan

    def epsilon(self) -> float:
        """An upper bound on the ε of everything booked."""
        return self._spent().epsilon

    def report(self) -> PrivacyReport:
        plan, spent = self.plan, self._spent()
        terms = plan or (self.means[-1] if self.means else None)
        return PrivacyReport(
            epsilon=spent.epsilon,
            delta=self._run.delta,
            steps=self.steps,
            sample_rate=plan.sample_rate if plan else 0.0,
            unit=plan.unit if plan else "row",
            units=terms.units if terms else 0,
            accountant=self._run.accountant,
            noise_multiplier=plan.schedule.first_sigma if plan else None,
            planned_epsilon=self._planned().epsilon,
            final_noise_multiplier=plan.schedule.sigma(max(0, self.steps - 1)) if plan else None,
            planned_steps=plan.last_step if plan else 0,
            private_means=len(self.means),
            answered_by=spent.accountant,
            caveats=tuple(sorted(self.caveats)),
        )

    def absorb(self, other: "Ledger") -> None:
        """Take in a checkpoint's ledger. Nothing that either has booked is forgotten."""
        if self.steps and other.steps and (self.run_id != other.run_id or self._mechanism != other._mechanism):
            raise PrivacyError(
                f"This strategy has taken {counted(self.steps, 'step')}, and the checkpoint holds "
                f"{counted(other.steps, 'step')} of a different run. One ledger cannot account for both. "
                "Load the checkpoint in a new Trainer with a new strategy."
            )
        if not self.steps or other.steps > self.steps:
            self.run_id, self.steps, self.plan = other.run_id, other.steps, other.plan
        known = {mean.id for mean in self.means}
        self.means = self.means + [mean for mean in other.means if mean.id not in known]
        self.caveats |= other.caveats
        if self.plan is not None and self.plan.means != self._mean_sigmas:
            self._close_plan()

    def to_dict(self) -> dict[str, Any]:
        """Plain Python types only, so that a checkpoint loads with `weights_only=True`."""
        state: dict[str, Any] = asdict(self) | {"version": FORMAT_VERSION, "caveats": sorted(self.caveats)}
        if self.plan is not None:
            del state["plan"]["means"]  # always those of the ledger
        return state

    @classmethod
    def from_dict(cls, state: Any) -> Self:
        version = state.get("version") if isinstance(state, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise PrivacyError(
                f"This privacy ledger has format {version}, and this lightning-dp reads up to {FORMAT_VERSION}. "
                "Upgrade lightning-dp."
            )
        try:
            require_choice("version", version, (FORMAT_VERSION,))
            return cls._parse(state)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise PrivacyError(
                f"The privacy ledger is damaged ({cause}), so what the run has spent is unknown. "
                "Use an intact checkpoint."
            ) from error

    @classmethod
    def _parse(cls, state: dict[str, Any]) -> Self:
        def optional(kind: type, values: Any) -> Any:
            return None if values is None else exactly(kind, values)

        def exactly(kind: Any, values: Any, **parsed: Any) -> Any:
            # Every field by name: a missing one must not fall back on its default.
            return kind(**{name: values[name] for name in kind.__dataclass_fields__ if name not in parsed}, **parsed)

        if not (isinstance(state["means"], list) and isinstance(state["caveats"], list)):
            raise TypeError("`means` and `caveats` must be lists")
        means = [exactly(Mean, mean, budget=optional(Budget, mean["budget"])) for mean in state["means"]]
        if not all(isinstance(name, str) for name in (state["run_id"], *state["caveats"], *(m.id for m in means))):
            raise TypeError("ids and caveats must be strings")
        steps = require_integer("steps", state["steps"], at_least=0)
        ledger = cls(state["run_id"], steps, None, means, set(state["caveats"]))
        if (plan := state["plan"]) is not None:
            schedule = exactly(Schedule, plan["schedule"], decay=optional(Decay, plan["schedule"]["decay"]))
            budget = optional(Budget, plan["budget"])
            ledger.plan = exactly(Plan, plan, schedule=schedule, budget=budget, means=ledger._mean_sigmas)
            if steps < plan["first_step"] or (plan["last_step"] is not None and steps > plan["last_step"]):
                raise ValueError(f"step {steps} lies outside its plan")
        elif steps:
            raise ValueError("it has steps but no plan")
        return ledger

    def _spent(self) -> Bound:
        spent = self._run.spent(self.steps)
        # Part of a run costs no more than all of it. So rounding cannot lift an earlier step over the budget.
        return spent if self.plan is None or self.plan.budget is None else min(spent, self._planned())

    def _planned(self) -> Bound:
        last_step = self.plan.last_step if self.plan else 0
        if last_step is None:
            return Bound(math.inf, self._run.accountant)
        return self._run.spent(max(last_step, self.steps))

    def _close_plan(self) -> None:
        if self.plan is not None:
            now = self.steps
            self.plan = replace(self.plan, means=self._mean_sigmas, first_step=now, wanted_step=now, last_step=now)

    @property
    def _run(self) -> Run:
        if self.plan is not None:
            return self.plan.run
        if not self.means:
            return Run(ACCOUNTANTS[0], delta_for(1, None))
        latest = self.means[-1]
        return Run(latest.accountant, delta_for(latest.units, latest.budget), self._mean_sigmas)

    @property
    def _budget(self) -> Budget | None:
        """The budget last given. Leaving it out later does not lift it."""
        if self.plan is not None:
            return self.plan.budget
        return self.means[-1].budget if self.means else None

    @property
    def _mean_sigmas(self) -> tuple[float, ...]:
        # Sorted, so that the order in which ledgers were merged cannot change the last bit of ε.
        return tuple(sorted(mean.sigma for mean in self.means))

    @property
    def _mechanism(self) -> object:
        return self.plan and self.plan.mechanism
