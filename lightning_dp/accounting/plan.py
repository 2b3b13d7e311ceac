"""What a fit will do: its sampling rate, its noise, and the step at which it must stop."""

from dataclasses import dataclass, replace

from lightning_dp.accounting.accountants import ACCOUNTANTS
from lightning_dp.accounting.budget import Budget, delta_for, rounded_up
from lightning_dp.accounting.calibration import MOST_STEPS, calibrate, last_affordable
from lightning_dp.accounting.run import Run
from lightning_dp.accounting.schedule import Schedule
from lightning_dp.errors import PrivacyError, require_choice, require_integer


@dataclass(frozen=True)
class Plan:
    """Made by `Ledger.plan_training`. Step counts are the ledger's, so they include earlier fits."""

    units: int
    unit: str
    batch_size: int
    budget: Budget | None
    accountant: str
    schedule: Schedule
    means: tuple[float, ...]  # the σ of each private mean that shares the budget
    first_step: int
    wanted_step: int | None
    last_step: int | None
    horizon: int = 1  # see `Run`; kept on resume, so that the same steps come to the same ε

    def __post_init__(self) -> None:
        for name in ("units", "batch_size", "horizon"):
            require_integer(name, getattr(self, name), at_least=1)
        require_integer("first_step", self.first_step, at_least=0)
        for name in ("wanted_step", "last_step"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), at_least=0)
        require_choice("accountant", self.accountant, ACCOUNTANTS)
        if not isinstance(self.unit, str) or not self.unit:
            raise PrivacyError(f"`unit` must be a name such as 'row' or 'patient', but is {self.unit!r}.")

    @property
    def sample_rate(self) -> float:
        return min(1.0, self.batch_size / self.units)

    @property
    def delta(self) -> float:
        return delta_for(self.units, self.budget)

    @property
    def halts_early(self) -> bool:
        """Whether the budget cuts the wanted steps short."""
        return self.last_step != self.wanted_step

    @property
    def mechanism(self) -> tuple[int, str, float, Schedule]:
        """What must stay the same for steps to be accounted jointly."""
        return self.units, self.unit, self.sample_rate, self.schedule

    @property
    def run(self) -> Run:
        return Run(self.accountant, self.delta, self.means, self.schedule, self.sample_rate, self.horizon)

    def describe(self) -> str:
        """The message that a fit starts with."""
        first = self.schedule.sigma(self.first_step)
        noise = f"σ = {first:.4g}"
        if self.last_step is None:
            noise += ", decaying" if self.schedule.decay else ""
            outcome = f"no last step and no budget, so ε grows without limit at δ = {self.delta:.3g}"
        else:
            last = self.schedule.sigma(max(self.first_step, self.last_step - 1))
            noise += f" falling to {last:.4g}" if last < first else ""
            earlier = f" after {self.first_step:,} earlier" if self.first_step else ""
            outcome = (
                f"{counted(self.last_step - self.first_step, 'step')}{earlier}, ending at "
                f"ε = {rounded_up(self.run.spent(self.last_step).epsilon)}, δ = {self.delta:.3g} per {self.unit}"
            )
        return f"Private training: {noise}, q = {self.sample_rate:.4g}, {outcome}.{self._describe_budget()}"

    def _describe_budget(self) -> str:
        if self.budget is None or self.last_step is None:
            return ""
        bought = self.last_step - self.first_step
        if not self.halts_early:
            return f"\nThe budget of {self.budget} buys all {counted(bought, 'step')}."
        if not bought:
            return f"\nThe budget of {self.budget} is spent: it buys no further step."
        wanted = "" if self.wanted_step is None else f" of the {self.wanted_step - self.first_step:,} wanted"
        return f"\nThe budget of {self.budget} buys {counted(bought, 'step')}{wanted}, and training halts there."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def calibrated(draft: Plan) -> Plan:
    """Choose the first σ so that the wanted steps spend the budget."""
    if draft.budget is None:
        raise PrivacyError(
            "There is no `noise_multiplier`, and no budget to calibrate one to. "
            "Add the callback `PrivacyBudget(epsilon=...)`, or give `DPStrategy(noise_multiplier=...)`."
        )
    if draft.wanted_step is None:
        raise PrivacyError(
            "σ cannot be calibrated to a run with no end. Set `max_epochs` or `max_steps`, "
            "or give a `noise_multiplier` and let the budget halt the run."
        )
    run = calibrate(draft.run, max(1, draft.wanted_step), draft.budget.spendable)
    if run is None:
        raise PrivacyError(_why_no_sigma_works(draft, draft.budget))
    return replace(draft, schedule=run.schedule, horizon=run.horizon)


def started(draft: Plan) -> Plan:
    """Begin with a given σ, and stop where the budget ends."""
    budget, wanted = draft.budget, draft.wanted_step
    if budget is None:
        return replace(draft, horizon=max(1, 32 * draft.schedule.steps_per_epoch if wanted is None else wanted))
    guess = _estimated_last_step(draft, budget)
    plan = _halted(replace(draft, horizon=max(1, min(_limit(draft), guess + guess // 16 + 1))), budget, guess)
    if plan.last_step == 0 and wanted != 0:
        raise PrivacyError(_why_no_step_fits(plan, budget))
    return plan


def continued(draft: Plan, stored: Plan, noise_multiplier: float | None) -> Plan:
    """Go on with the stored schedule, and stop where the budget ends."""
    sigma = stored.schedule.first_sigma
    for name, old, new in (
        ("the number of units", stored.units, draft.units),
        ("the unit", stored.unit, draft.unit),
        ("the sample rate (batch size / units)", _rate_of(stored), _rate_of(draft)),
        ("`noise_multiplier`", sigma, sigma if noise_multiplier is None else noise_multiplier),
        ("the noise decay", stored.schedule.decay, draft.schedule.decay),
    ):
        if old != new:
            raise PrivacyError(
                f"This run has taken {counted(draft.first_step, 'step')} with {name} at {old}, and it is now {new}. "
                "A schedule chosen after seeing results cannot be accounted jointly with the first. Restore the old "
                "value, or load the weights into a new run with a new strategy and add the two runs' ε and δ."
            )
    draft = replace(draft, schedule=stored.schedule, horizon=stored.horizon)
    if draft.budget is None:
        return draft
    unchanged = (draft.budget, draft.run) == (stored.budget, stored.run)
    guess = stored.last_step if unchanged and stored.last_step else _estimated_last_step(draft, draft.budget)
    return _halted(draft, draft.budget, guess)


def _rate_of(plan: Plan) -> str:
    return f"{min(plan.batch_size, plan.units)}/{plan.units}"


def _limit(plan: Plan) -> int:
    return MOST_STEPS if plan.wanted_step is None else plan.wanted_step


def _estimated_last_step(plan: Plan, budget: Budget) -> int:
    guess = plan.first_step + plan.schedule.steps_per_epoch
    return last_affordable(plan.run.estimate, budget.spendable, plan.first_step, _limit(plan), guess, rough=True)


def _halted(plan: Plan, budget: Budget, guess: int) -> Plan:
    run = plan.run
    last = last_affordable(
        lambda steps: run.spent(steps).epsilon, budget.spendable, plan.first_step, _limit(plan), guess
    )
    return replace(plan, last_step=last)


def _why_no_step_fits(plan: Plan, budget: Budget) -> str:
    steps = plan.wanted_step or plan.schedule.steps_per_epoch
    run = calibrate(plan.run, steps, budget.spendable)
    if run is None:
        return _why_no_sigma_works(plan, budget)
    return (
        f"The budget of {budget} buys no step at `noise_multiplier={plan.schedule.first_sigma:g}`: the first would "
        f"reach ε = {rounded_up(plan.run.spent(1).epsilon)}. With `noise_multiplier="
        f"{rounded_up(run.schedule.first_sigma)}` it buys {counted(steps, 'step')}. Use that, leave "
        "`noise_multiplier` out to have it calibrated, or raise `epsilon`."
    )


def _why_no_sigma_works(plan: Plan, budget: Budget) -> str:
    cause = f"No noise multiplier keeps training within the budget of {budget}"
    if plan.means:
        return (
            f"{cause}, of which private means have spent {rounded_up(plan.run.spent(0).epsilon)}. "
            "Lower their `budget_share`, or raise `epsilon`."
        )
    gentler = ", decay the noise more slowly" if plan.schedule.decay else ""
    tighter = "" if plan.accountant == "pld" else ', use `accountant="pld"`'
    return f"{cause}. Raise `epsilon`{gentler}{tighter}, or take fewer steps."
