"""The (ε, δ) that a run may spend."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

from lightning_dp.errors import PrivacyError, require_number

SMALLEST_DELTA = 1e-12


@dataclass(frozen=True)
class Budget:
    """At most `epsilon` at `delta`, of which the share `reserve` is held back for other uses."""

    epsilon: float
    delta: float | None = None
    reserve: float = 0.0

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

    @property
    def spendable(self) -> float:
        return self.epsilon * (1 - self.reserve)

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
