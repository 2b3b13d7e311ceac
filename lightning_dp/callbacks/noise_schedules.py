"""Callbacks that change σ as training goes on. A schedule is fixed, and accounted, before step 1."""

from collections.abc import Callable
from typing import Any, Literal

from lightning_dp.accounting import Decay
from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.core import Draft
from lightning_dp.errors import refuse_if, suggests_arguments


class NoiseSchedule(PrivacyCallback):
    """Gives each step a σ of your choosing, up to a factor that the budget or the first `noise_multiplier` sets.

    The function is evaluated once, before step 1, and its values go into the ledger. Training and accounting both read
    those, and so does a resumed run, which holds the last value if it goes on for longer.

    Args:
        function: `function(step, steps)` returns a positive number for each step from 0 to `steps` − 1.

    Example:
        ```python
        noisy_start = NoiseSchedule(lambda step, steps: 1.5 + 0.5 * math.cos(math.pi * step / steps))
        ```
    """

    @suggests_arguments
    def __init__(self, function: Callable[..., Any]) -> None:
        refuse_if(not callable(function), f"`function` must take the step and the steps, but is {function!r}.")
        self.function = function

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(schedule=self.function)


class NoiseDecay(NoiseSchedule):
    """The schedule σₜ = σ₀·γᵗ. It is stored as that formula, so with `gamma` it also serves a run with no set end.

    Args:
        gamma: The factor γ. Give this or `final_ratio`.
        final_ratio: The last σ divided by the first.
        interval: Whether t counts epochs or steps.
        warmup_epochs: How long σ stays at σ₀ before t starts to count.

    Example:
        ```python
        L.Trainer(max_epochs=20, strategy=DPStrategy(), callbacks=[PrivacyBudget(3.0), NoiseDecay(0.97)])
        ```
    """

    @suggests_arguments
    def __init__(
        self,
        gamma: float | None = None,
        final_ratio: float | None = None,
        interval: Literal["epoch", "step"] = "epoch",
        warmup_epochs: int = 0,
    ) -> None:
        self.gamma, self.final_ratio, self.interval, self.warmup_epochs = gamma, final_ratio, interval, warmup_epochs
        self.configure_privacy(Draft())  # This checks the arguments.

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(schedule=Decay(self.gamma, self.final_ratio, self.interval, self.warmup_epochs))
