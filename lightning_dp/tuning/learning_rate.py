"""Sets a module's learning rate and its schedule from outside, so that they can be tuned with the module unchanged."""

import math
from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_dp.errors import PrivacyError, require_choice, require_number, suggests_arguments

RateSchedule = Literal["own", "constant", "linear", "cosine"]

#: The share of the first rate that is left, from the share of the run that is done.
SHAPES: dict[RateSchedule, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


class LearningRate(Callback):
    """Scales the rate of every parameter group, and can replace its schedule, under any strategy. It costs no ε.

    Args:
        factor: Multiplies the rates that the module's `configure_optimizers` chose.
        schedule: "own" keeps the module's scheduler, if it has one. The others override it at every step: "linear"
            and "cosine" fall from the peak rate to zero over the run.

    Example:
        ```python
        Trainer(max_epochs=10, callbacks=[LearningRate(factor=3.0, schedule="cosine")])
        ```
    """

    @suggests_arguments
    def __init__(self, factor: float = 1.0, schedule: RateSchedule = "own") -> None:
        require_choice("schedule", schedule, ("own", *SHAPES))
        self.factor = require_number("factor", factor, above=0)
        self.schedule = schedule
        self._steps = math.inf
        #: A stack, since the hooks run again when an optimizer's `step` calls its parent's.
        self._own_rates: list[list[Any]] = []
        self._hooks: list[RemovableHandle] = []

    def __repr__(self) -> str:
        return f"LearningRate(factor={self.factor!r}, schedule={self.schedule!r})"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps, self._own_rates = trainer.estimated_stepping_batches, []
        if self.schedule in ("linear", "cosine") and not 0 <= self._steps < math.inf:
            raise PrivacyError(f"A {self.schedule} schedule needs the run's length. Set `max_epochs` or `max_steps`.")
        if self.schedule == "own":
            # Many schedulers work from the previous rate, so they must never see a scaled one.
            for optimizer in trainer.optimizers:
                self._hooks.append(optimizer.register_step_pre_hook(self._scale))
                self._hooks.append(optimizer.register_step_post_hook(self._restore))

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.schedule == "own":
            return
        left = SHAPES[self.schedule](min(1.0, trainer.global_step / max(1, self._steps)))
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            # Kept in the group, so that it is in checkpoints. `OneCycleLR` starts below its peak, `max_lr`.
            peak = group.get("max_lr") or group.setdefault("initial_lr", group["lr"])
            group["lr"] = self.factor * left * peak

    def on_train_end(self, *_: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _scale(self, optimizer: Optimizer, *_: Any) -> None:
        self._own_rates.append([group["lr"] for group in optimizer.param_groups])
        for group, rate in zip(optimizer.param_groups, self._own_rates[0], strict=True):
            group["lr"] = self.factor * rate

    def _restore(self, optimizer: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, self._own_rates.pop(), strict=True):
            group["lr"] = rate
