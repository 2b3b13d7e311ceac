"""Makes a scheduler's signals wait for the end of a step.

Lightning's handlers save a checkpoint and talk to other processes from wherever the signal lands. Inside a step the
model holds raw data, and the other processes are waiting for something else.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_dp._compat import lightning_internals

_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")


class DeferredSignals:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        requeue = lightning_internals.requeue_signal(trainer)
        numbers = {requeue, *(getattr(signal, name, None) for name in _NAMES)}
        self._numbers = sorted(number for number in numbers if number is not None)
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._waiting: set[int] = set()

    @contextlib.contextmanager
    def during_fit(self) -> Iterator[None]:
        """A signal with no handler in Python is left alone: it ends the process, as a kill does."""
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._keep)
        try:
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def deliver(self) -> None:
        """Every process calls this at the same point, and handles what any of them has received."""
        arrived = [number in self._waiting for number in self._numbers]
        if self._trainer.world_size > 1:
            own = torch.tensor(arrived, dtype=torch.uint8, device=self._trainer.strategy.root_device)
            arrived = self._trainer.strategy.all_gather(own).any(0).tolist()
        for number, has_arrived in zip(self._numbers, arrived, strict=True):
            if has_arrived and number in self._handlers:
                self._waiting.discard(number)
                self._handlers[number](number, None)

    def _keep(self, number: int, frame: Any) -> None:
        self._waiting.add(number)
