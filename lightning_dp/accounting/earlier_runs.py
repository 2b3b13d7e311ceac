"""Runs on the same people that the weights went through before this one.

Each plan was chosen after seeing the last run's results, so they cannot be accounted jointly. Their ε and δ add up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_dp.accounting.budget import SMALLEST_DELTA, Budget, rounded_up
from lightning_dp.accounting.unit_names import is_same_unit
from lightning_dp.errors import PrivacyError, require_number

# A finished run leaves a sliver of its budget. Training on that alone would bury the model in noise.
_LEAST_SHARE = 0.05
_OTHER_REMEDIES = (
    "To start again, build a new model. To go on with the earlier run, give `fit` its `ckpt_path`. "
    "If this data is about other people, write `DPStrategy(new_people=True)`."
)


@dataclass(frozen=True)
class EarlierRun:
    """The guarantee of one earlier run. `name` identifies it, so that it counts only once."""

    name: str
    epsilon: float
    delta: float
    unit: str | None

    def __post_init__(self) -> None:
        if self.epsilon != math.inf:
            require_number("epsilon", self.epsilon, at_least=0)
        require_number("delta", self.delta, at_least=0)
        if not isinstance(self.name, str) or not isinstance(self.unit, str | None):
            raise TypeError("the name and unit of a run must be strings")


def merged(runs: Sequence[EarlierRun]) -> list[EarlierRun]:
    """Each run once, at the most that it is known to have cost."""
    by_name = {run.name: run for run in sorted(runs, key=lambda run: (run.epsilon, run.delta))}
    return [by_name[name] for name in sorted(by_name)]


def spent_by(runs: Sequence[EarlierRun]) -> tuple[float, float]:
    return math.fsum(run.epsilon for run in runs), math.fsum(run.delta for run in runs)


def left_of(budget: Budget, runs: Sequence[EarlierRun]) -> Budget:
    """A budget limits the ε of the weights, so a new run gets what the earlier ones have left."""
    if not runs:
        return budget
    epsilon, delta = spent_by(runs)
    epsilon_left = budget.spendable - epsilon
    delta_left = None if budget.delta is None else budget.delta - delta
    if epsilon_left >= _LEAST_SHARE * budget.spendable and (delta_left is None or delta_left >= SMALLEST_DELTA):
        return Budget(epsilon_left, delta_left, phases=budget.phases)
    total = f"epsilon={rounded_up(epsilon / (1 - budget.reserve) + budget.epsilon)}"
    total += "" if budget.delta is None else f", delta={rounded_up(delta + budget.delta)}"
    further = f"To train further, give the total of all runs, such as `PrivacyBudget({total})`. "
    raise PrivacyError(
        f"Earlier training of these weights has spent ε = {rounded_up(epsilon)}, δ = {delta:.3g}, which leaves too "
        f"little of the budget of {budget}. {further if epsilon < math.inf else ''}{_OTHER_REMEDIES}"
    )


def refuse_other_units(unit: str, runs: Sequence[EarlierRun]) -> None:
    for run in runs:
        if not is_same_unit(run.unit, unit):
            raise PrivacyError(
                f"These weights were trained with ε for each {run.unit}, and this run protects each {unit}. Those do "
                f"not add up, so keep the unit. {_OTHER_REMEDIES}"
            )
