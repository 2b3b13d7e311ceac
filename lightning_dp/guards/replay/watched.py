"""The Python values that a step depends on. A recording holds them fixed, so it is dropped when one changes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_dp.engine.seeding import python_random_state
from lightning_dp.guards.replay.code_reads import CodeReads
from lightning_dp.guards.replay.description import Description, Ignored
from lightning_dp.guards.user_step import UserStep


class StepInputs:
    """All that the model and the step's function hold, and whichever globals the step is seen to read."""

    def __init__(self, model: nn.Module, step: UserStep) -> None:
        self._model, self._step, self._code = model, step, CodeReads()
        self._description: Description | None = None
        self._ignored = Ignored()

    def leave_out(self, datasets: Iterable[Any]) -> None:
        self._ignored = self._ignored._replace(ids=frozenset(map(id, datasets)))

    @property
    def size(self) -> int:
        """About how many values `has_changed` looks at."""
        return (self._description or self._describe()).size

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Learn which values the step reads."""
        self._description = None
        with self._code.tracing():
            yield

    def is_repeatable(self, run: Callable[[], Any]) -> bool:
        """Not if the step draws Python's random numbers, changes a value that it reads, or reaches outside Python."""
        randomness, before = python_random_state(), self._describe()
        run()
        return not self._code.reaches_outside and randomness == python_random_state() and before == self._describe()

    def has_changed(self) -> bool:
        """Since the last call."""
        before = self._description
        if before is not None and before.is_current(self._values()):
            return False
        self._description = self._describe()
        return self._description != before

    def _values(self) -> list[Any]:
        autocasts = torch.is_autocast_enabled(self._step.device.type)
        return [self._model, self._step.function, autocasts, *self._code.global_values()]

    def _describe(self) -> Description:
        return Description(self._values(), self._code.names, self._step.device.type, self._ignored)
