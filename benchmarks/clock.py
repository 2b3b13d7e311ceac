"""Times a training loop from the inside, and holds it still between its turns."""

import statistics
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import torch

from benchmarks import memory

_MOST_RESTARTS = 20


@dataclass(frozen=True)
class Turn:
    """Run for at least this many steps and seconds. A warm-up starts counting again after each one-off cost."""

    steps: int
    seconds: float = 0.0
    is_warm_up: bool = False


@dataclass
class Reading:
    steps: int = 0
    seconds: float = 0.0
    first_step_seconds: float | None = None
    #: From each epoch's last step to the start of the next epoch. Not part of `seconds`.
    epoch_end_seconds: list[float] = field(default_factory=list)


class Clock:
    """The ends of epochs are timed apart, since made-up epochs are far shorter than real ones.

    `hand_over` reports a finished turn, and blocks until the next.
    """

    def __init__(self, device: str, first_turn: Turn, hand_over: Callable[[Reading], Turn]) -> None:
        self._is_cuda, self._hand_over = device == "cuda", hand_over
        self._reading = Reading()
        self._is_between_epochs = False
        self._stopped_at = 0.0
        self.restart()
        self._script = self._take_turns(first_turn)
        next(self._script)

    def restart(self) -> None:
        self._started_at = self._settled_time()

    def step_ended(self, ends_epoch: bool) -> None:
        next(self._script)
        if ends_epoch:
            self._is_between_epochs, self._stopped_at = True, self._settled_time()

    def epoch_started(self) -> None:
        if self._is_between_epochs:
            self._is_between_epochs, pause = False, self._settled_time() - self._stopped_at
            self._reading.epoch_end_seconds.append(pause)
            self._started_at += pause

    def _settled_time(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    # Each `yield` below lets the loop take one step.

    def _take_turns(self, turn: Turn) -> Generator[None, None, None]:
        yield
        first_step_seconds, lead_in = self._settled_time() - self._started_at, 0
        while True:
            for _ in range(lead_in):  # refills the caches that the others' turns emptied
                yield
            self._reading = Reading(first_step_seconds=first_step_seconds)
            yield from self._warm_up(turn) if turn.is_warm_up else self._time(turn)
            lead_in = 3 if self._is_cuda and memory.release_large_cache() else 1
            turn = self._hand_over(self._reading)

    def _time(self, turn: Turn) -> Generator[None, None, None]:
        self.restart()
        while self._reading.steps < turn.steps or time.perf_counter() - self._started_at < turn.seconds:
            yield
            self._reading.steps += 1
        self._reading.seconds = self._settled_time() - self._started_at

    def _warm_up(self, turn: Turn) -> Generator[None, None, None]:
        durations: list[float] = []
        for _ in range(_MOST_RESTARTS):
            while len(durations) < turn.steps or sum(durations) < turn.seconds:
                self.restart()
                yield
                durations.append(self._settled_time() - self._started_at)
            # Well beyond what an unusually large Poisson batch explains.
            limit = 3 * statistics.median_low(durations) + 0.1
            spikes = [index for index, duration in enumerate(durations) if duration > limit]
            if not spikes:
                break
            del durations[: spikes[-1] + 1]
        self._reading.steps, self._reading.seconds = len(durations), sum(durations)
