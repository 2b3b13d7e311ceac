"""Completes a draft plan: chooses its noise, and the step at which the budget ends."""

from dataclasses import replace

from lightning_dp.accounting.budget import Budget, Phase, rounded_up
from lightning_dp.accounting.calibration import MOST_STEPS, calibrate, last_affordable
from lightning_dp.accounting.plan import Plan, counted
from lightning_dp.errors import PrivacyError

#: The most bands that are chosen automatically. Each keeps one more copy of the gradient in memory.
MOST_BANDS = 32
# More bands must lower the error by this much to be worth their memory.
_WORTHWHILE_GAIN = 1.02


def calibrated(draft: Plan) -> Plan:
    """Choose the first σ so that the wanted steps spend the budget."""
    if draft.budget is None:
        raise PrivacyError(
            "There is no `noise_multiplier`, and no budget to calibrate one to. "
            "Add the callback `PrivacyBudget(epsilon=...)`, or give `DPStrategy(noise_multiplier=...)`."
        )
    if draft.budget.phases:
        return _calibrated_by_phase(draft, draft.budget)
    if draft.wanted_step is None:
        raise PrivacyError(
            "σ cannot be calibrated to a run with no end. Set `max_epochs` or `max_steps`, "
            "or give a `noise_multiplier` and let the budget halt the run."
        )
    run = calibrate(draft.run, max(1, draft.wanted_step), draft.budget.spendable)
    if run is None:
        raise PrivacyError(_why_no_sigma_works(draft, draft.budget))
    return replace(draft, schedule=run.schedule, horizon=run.horizon)


def with_best_bands(draft: Plan, most: int) -> Plan:
    """Calibrate for several numbers of bands, and keep the one with the least expected error."""
    from lightning_dp.accounting.bands import expected_error

    best = calibrated(draft)
    steps = max(1, best.last_step or 0)
    most = min(most, draft.most_bands, steps)
    for bands in sorted({min(2**power, most) for power in range(1, most.bit_length() + 1)} - {1}):
        plan = calibrated(replace(draft, bands=bands))
        old, new = (one.schedule.first_sigma * expected_error(one.bands, steps) for one in (best, plan))
        best = plan if new * _WORTHWHILE_GAIN < old else best
    return best


def _calibrated_by_phase(draft: Plan, budget: Budget) -> Plan:
    """Each phase gets the σ at which it and those before it, accounted jointly, reach their summed ε."""
    plan, end, epsilon = draft, 0, 0.0
    for number, phase in enumerate(budget.phases, 1):
        steps = phase.epochs * draft.schedule.steps_per_epoch
        own = draft.schedule.phase_from(end, steps)
        plan = replace(plan, schedule=plan.schedule.followed_by(own) if end else own)
        end, epsilon = end + steps, min(epsilon + phase.epsilon, budget.spendable)
        if (run := calibrate(plan.run, end, epsilon)) is None:
            raise PrivacyError(
                f"No noise multiplier keeps phase {number} within its ε = {phase.epsilon:g}. Give it more, or lower "
                "the `budget_share` of private means and metrics."
            )
        plan = replace(plan, schedule=run.schedule, horizon=run.horizon)
    return replace(plan, last_step=_limit(plan))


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
    has_outlived_phases = not _phases_of(draft) and draft.first_step >= _phased_steps(stored)
    for name, old, new in (
        ("the number of units", stored.units, draft.units),
        ("the unit", stored.unit, draft.unit),
        ("the sample rate (batch size / units)", _rate_of(stored), _rate_of(draft)),
        ("`noise_multiplier`", sigma, sigma if noise_multiplier is None else noise_multiplier),
        ("the noise decay", stored.schedule.decay, draft.schedule.decay),
        ("`bands`", stored.bands, draft.bands),
        ("the phases", _phases_of(stored), _phases_of(stored if has_outlived_phases else draft)),
    ):
        if old != new:
            raise PrivacyError(
                f"This run has taken {counted(draft.first_step, 'step')} with {name} at {old}, and it is now {new}. "
                "A schedule chosen after seeing results cannot be accounted jointly with the first. Restore the old "
                "value, or load the weights into a new run with a new strategy and add the two runs' ε and δ."
            )
    # A fit deals the units into new groups, so it cannot finish the cycle that the last one began.
    skipped = stored.skipped_steps + -(draft.first_step + stored.skipped_steps) % stored.bands
    draft = replace(
        draft, schedule=stored.schedule, horizon=stored.horizon, series=stored.series, skipped_steps=skipped
    )
    if draft.budget is None:
        return draft
    unchanged = (draft.budget, draft.run) == (stored.budget, stored.run)
    guess = stored.last_step if unchanged and stored.last_step else _estimated_last_step(draft, draft.budget)
    return _halted(draft, draft.budget, guess)


def _rate_of(plan: Plan) -> str:
    return f"{min(plan.batch_size, plan.units)}/{plan.units}"


def _phases_of(plan: Plan) -> list[Phase]:
    return list(plan.budget.phases) if plan.budget else []


def _phased_steps(plan: Plan) -> int:
    return plan.budget.phased_epochs * plan.schedule.steps_per_epoch if plan.budget else 0


def _limit(plan: Plan) -> int:
    wanted = MOST_STEPS if plan.wanted_step is None else plan.wanted_step
    return max(plan.first_step, min(_phased_steps(plan) or MOST_STEPS, wanted))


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
    if plan.series:
        return f"{cause} beside its private metrics and means. Lower their `budget_share`, or raise `epsilon`."
    if plan.means:
        return (
            f"{cause}, of which private means have spent {rounded_up(plan.run.spent(0).epsilon)}. "
            "Lower their `budget_share`, or raise `epsilon`."
        )
    gentler = ", decay the noise more slowly" if plan.schedule.decay else ""
    tighter = "" if plan.accountant == "pld" else ', use `accountant="pld"`'
    return f"{cause}. Raise `epsilon`{gentler}{tighter}, or take fewer steps."
