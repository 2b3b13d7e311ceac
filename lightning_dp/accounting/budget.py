"""The (ε, δ) that a run may spend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Any

from lightning_dp.errors import PrivacyError, require_integer, require_number

SMALLEST_DELTA = 1e-12


@dataclass(frozen=True)
class Phase:
    """A part of training with a σ of its own. The whole run stays within the `PrivacyBudget`.

    Args:
        epsilon: How much it adds to the run's ε. Phases are accounted jointly, so a later one gets more for that.
        epochs: How long it lasts.
        unfreeze: The names of submodules or parameters that stay frozen until it starts.

    Example:
        ```python
        PrivacyBudget(3.0, phases=[Phase(2.0, epochs=10), Phase(1.0, epochs=5, unfreeze=["backbone"])])
        ```
    """

    epsilon: float
    epochs: int
    unfreeze: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", require_number("epsilon", self.epsilon, above=0))
        object.__setattr__(self, "epochs", require_integer("epochs", self.epochs, at_least=1))
        names = [self.unfreeze] if isinstance(self.unfreeze, str) else self.unfreeze
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise PrivacyError(f"`unfreeze` must list names such as 'backbone', but is {self.unfreeze!r}.")
        object.__setattr__(self, "unfreeze", tuple(names))


def as_phases(phases: Any) -> tuple[Phase, ...]:
    """Each may also be a dict of `Phase`'s arguments, or a pair (epsilon, epochs)."""
    try:
        return tuple(
            one if isinstance(one, Phase) else Phase(**one) if isinstance(one, Mapping) else Phase(*one)
            for one in (() if phases is None else phases)
        )
    except TypeError:
        raise PrivacyError(
            f"`phases` must be a list such as [Phase(epsilon=2.0, epochs=10), Phase(epsilon=1.0, epochs=5)], "
            f"but is {phases!r}."
        ) from None


@dataclass(frozen=True)
class Budget:
    """At most `epsilon` at `delta`, of which the share `reserve` is held back for other uses."""

    epsilon: float
    delta: float | None = None
    reserve: float = 0.0
    phases: tuple[Phase, ...] = ()

    def __post_init__(self) -> None:
        # Stored as plain floats: a NumPy scalar would stop a checkpoint from loading with `weights_only=True`.
        object.__setattr__(self, "epsilon", require_number("epsilon", self.epsilon, above=0))
        object.__setattr__(self, "reserve", require_number("reserve", self.reserve, at_least=0, below=1))
        if self.delta is not None:
            delta = require_number("delta", self.delta, above=0, below=1)
            if delta < SMALLEST_DELTA:
                raise PrivacyError(
                    f"`delta` is {delta:g}, so small that the accountant's rounding errors would outweigh it. "
                    f"Use at least {SMALLEST_DELTA:g}, or leave it out to get min(1e-5, N^-1.1)."
                )
            object.__setattr__(self, "delta", delta)
        object.__setattr__(self, "phases", as_phases(self.phases))
        if (total := sum(phase.epsilon for phase in self.phases)) > self.spendable * (1 + 1e-9):
            raise PrivacyError(f"The phases add up to ε = {total:g}, over the budget of {self}. Raise `epsilon`.")

    @property
    def spendable(self) -> float:
        return self.epsilon * (1 - self.reserve)

    @property
    def phased_epochs(self) -> int:
        """How long its phases last together, or 0 if it has none."""
        return sum(phase.epochs for phase in self.phases)

    def arguments_at(self, epsilon: float) -> dict[str, Any]:
        """The arguments of the same budget at another ε, in plain types. Phases keep their shares."""
        phases = [
            {"epsilon": phase.epsilon * epsilon / self.epsilon, "epochs": phase.epochs, "unfreeze": [*phase.unfreeze]}
            for phase in self.phases
        ]
        return {"epsilon": epsilon, "delta": self.delta, "reserve": self.reserve, "phases": phases}

    def __str__(self) -> str:
        held_back = f" ({self.epsilon:g} less a reserve of {100 * self.reserve:g}%)" if self.reserve else ""
        return f"ε = {self.spendable:g}{held_back}"


def delta_for(units: int, budget: Budget | None) -> float:
    """The budget's δ, or else one below 1/N, at which publishing a random unit outright would qualify."""
    if budget is not None and budget.delta is not None:
        return budget.delta
    return min(1e-5, units**-1.1)


def rounded_up(value: float) -> str:
    """Four significant digits, and never less than `value`: the safe side for an ε spent or a σ advised."""
    ceiling = float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(float(value))))
    return f"{ceiling:g}".replace("inf", "∞")
