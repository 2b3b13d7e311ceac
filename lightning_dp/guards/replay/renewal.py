"""Makes, checks and drops the recordings of a step: between steps, on made-up examples, and all at once.

The private batch has no part in it. So a stale value that slips past `StepInputs` costs accuracy, and never privacy.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp import messages
from lightning_dp.engine import ClippedSum, Engine, Examples
from lightning_dp.engine.clipping import Gradient
from lightning_dp.engine.isolation import Retry
from lightning_dp.engine.replay.base import Graph, Pass, Replay
from lightning_dp.engine.replay.cpu import CpuGraph
from lightning_dp.engine.replay.cuda import CudaGraph
from lightning_dp.engine.replay.recording import READS_VALUES, KernelCounter, Unrecordable
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.tape import Unmappable
from lightning_dp.guards.no_harm.influence import CheckedOnTheCpu
from lightning_dp.guards.no_trace.guard import StateGuard
from lightning_dp.guards.replay.shapes import Shapes
from lightning_dp.guards.replay.watched import StepInputs

GRAPHS: dict[str, type[Graph]] = {"cpu": CpuGraph, "cuda": CudaGraph}

_KEEPS_CHANGING = "the step reads or writes a value that keeps changing, such as `global_step`, a file or the clock"
_WOULD_NOT_PAY = "it would not pay"
_DIFFERS = "a recording of the step does not give the step's own result"
# Recording takes about as long as this many replays save. It stops once it has been wasted this often in a row.
_BREAK_EVEN, _MOST_WASTED = 30, 3
_MOST_CHANGES = 8
# A recording is held to the step again at this age, and then at gaps that double up to a limit.
_FIRST_AUDIT, _LONGEST_GAP = 32, 128
# Comparing this many watched values takes as long as one kernel's Python.
_VALUES_PER_CALL = 300
_NO_CLIPPING = 1e18


class _Fill(NamedTuple):
    """Made-up values: whole numbers are all the same, and others lie at random between `lowest` and 1."""

    whole_number: int
    lowest: float

    def like(self, template: Examples, size: int) -> Examples:
        def column(like: Tensor) -> Tensor:
            values, is_whole = like.new_empty(like.shape), not (like.is_floating_point() or like.is_complex())
            return values.fill_(self.whole_number) if is_whole else values.uniform_(self.lowest)

        return template.select([0] * size).map_tensors(column)


# An index of 1 is out of range for a table with one row, and a length of 0 or a negative probability may be too.
_FILLS = (_Fill(0, 0.0), _Fill(1, -1.0), _Fill(1, 0.0))


class _Choice(NamedTuple):
    """An outline to record, with the numbers of rows, and the made-up values that the step takes."""

    template: Examples
    sizes: list[int]
    fills: list[_Fill]


class Recordings:
    """A step's current `Replay`. With `is_forced`, it is recorded whether or not that is expected to pay."""

    def __init__(
        self,
        engine: Engine,
        guard: StateGuard,
        withheld: Callable[[], contextlib.AbstractContextManager[Any]],
        inputs: StepInputs,
        shapes: Shapes,
        is_forced: bool,
    ) -> None:
        self._engine, self._guard, self._withheld, self._inputs = engine.twin(), guard, withheld, inputs
        self._engine.whitening = engine.whitening
        self._shapes, self._is_forced = shapes, is_forced
        self._replay: Replay | None = None
        self._chosen: list[_Choice] = []
        self._graphs: dict[Hashable, list[Graph]] = {}
        self._held_fixed: Hashable = None
        self._age = self._changes = self._times_wasted = self._kernels = 0
        #: Why the step is not replayed, once that is known.
        self.obstacle: str | None = None

    def for_step(self, total: ClippedSum) -> Replay | None:
        """Call it while the sum is empty."""
        if self.obstacle:
            return None
        held_fixed, self._held_fixed = self._held_fixed, GRAPHS[total.device.type].holds_fixed(total)
        self._inputs.leave_out(self._guard.outside)
        try:
            has_changed = held_fixed is not None and (self._inputs.has_changed() or held_fixed != self._held_fixed)
        except Exception:  # An object of the user's does not let itself be looked into.
            has_changed = True
        if has_changed:
            self._forget()
        elif self._replay is None:
            self._attempt(self._record if self._chosen else self._survey, total)
        elif self._age >= _FIRST_AUDIT and (self._age.bit_count() == 1 or self._age % _LONGEST_GAP == 0):
            self._attempt(partial(self._check, sizes=slice(1)), total)
            if self.obstacle == _DIFFERS:
                messages.warn(
                    "A value that `training_step` reads has changed unnoticed, so some of the latest steps used its "
                    "old value. ε holds, and steps are no longer replayed. `compile=False` turns that off throughout."
                )
        self._age += 1
        return self._replay

    def _forget(self) -> None:
        if self._replay is None:
            self._changes += 1
        else:
            self._changes, self._times_wasted = 0, self._times_wasted + 1 if self._age < _BREAK_EVEN else 0
        self._replay, self._graphs, self._chosen = None, {}, []
        if self._changes > _MOST_CHANGES or self._times_wasted >= _MOST_WASTED:
            self.obstacle = _KEEPS_CHANGING

    def _attempt(self, work: Callable[[ClippedSum, Pass], None], total: ClippedSum) -> None:
        def run(examples: Examples) -> Any:
            return self._engine.unbranched(examples, total)

        try:
            with seeded(0, total.device), self._withheld(), self._guard.step(), _unclipped(total):
                with self._engine.guarded_by(self._guard):
                    work(total, run)
                if self._guard.has_written and self._age == 0:
                    # Some writes happen only once, such as noting a logged name. The first step makes those.
                    self._chosen = []
                    return
                if self._guard.has_written:
                    raise Unrecordable("the step writes to a tensor or an attribute that outlives it")
            self._inputs.has_changed()  # The recording may have shown more that the step reads.
            # Only now, since during a step the guard hides large containers.
            if not self._is_forced and self._inputs.size > _VALUES_PER_CALL * self._kernels:
                raise Unrecordable(_WOULD_NOT_PAY)
            return
        except Unrecordable as cause:
            self.obstacle = str(cause)
        except Unmappable:
            self.obstacle = READS_VALUES
        except (Retry, Exception):
            self.obstacle = "one of its operations could not be recorded"
        self._replay, self._graphs = None, {}

    def _survey(self, total: ClippedSum, run: Pass) -> None:
        """Find what is worth recording, and what it reads. It is recorded once that has held for a step."""
        kind, (templates, public, actual, _) = GRAPHS[total.device.type], self._shapes
        for template in templates:
            counters = ((fill, _tried(run, fill.like(template, 2), total.device)) for fill in _FILLS)
            fill, counter = next(((fill, counter) for fill, counter in counters if counter), (_FILLS[0], None))
            if counter is None:
                raise Unrecordable("the step fails on made-up input")
            load = counter.bytes / 2 / counter.kernels / kind.bytes_per_call
            if not self._is_forced and public.best_sizes(load, kind.overlaps)[1] <= 0:
                break
            fills = [fill, *(fill for fill, counter in counters if counter)]
            with self._inputs.watching():
                run(fill.like(template, 2))
            if not self._inputs.is_repeatable(partial(run, fill.like(template, 2))):
                raise Unrecordable(_KEEPS_CHANGING)
            self._kernels = counter.kernels
            self._chosen.append(_Choice(template, actual.best_sizes(load, kind.overlaps)[0], fills))
        if not self._chosen:
            raise Unrecordable(_WOULD_NOT_PAY)

    def _record(self, total: ClippedSum, run: Pass) -> None:
        kind, clipped_into = GRAPHS[total.device.type], None if self._shapes.has_units else total
        self._graphs = {
            template.outline: [kind(fills[0].like(template, size), run, clipped_into) for size in sizes]
            for template, sizes, fills in self._chosen
        }
        self._check(total, run)
        self._replay, self._age = Replay(self._graphs, total, self._shapes.has_units), 0

    def _check(self, total: ClippedSum, run: Pass, sizes: slice = slice(None)) -> None:
        """On other values than it was recorded on, which shows one that was baked in. A zero sum shows nothing."""
        for template, _, fills in self._chosen:
            for graph in self._graphs[template.outline][sizes]:
                errors = (self._error(graph, fill.like(template, graph.size), total, run) for fill in reversed(fills))
                if not next((error for error in errors if not math.isnan(error)), math.inf) <= graph.tolerance:
                    raise Unrecordable(_DIFFERS)

    def _error(self, graph: Graph, examples: Examples, total: ClippedSum, run: Pass) -> float:
        with seeded(1, total.device):
            total.flat.zero_()
            graph.load(examples)
            graph.run()
            if self._shapes.has_units:
                replayed = self._sum(graph.gradients(), graph.size, total)
            else:
                graph.add_to(total)
                replayed = torch.cat(total.segments)
        with seeded(1, total.device):
            expected = self._sum(run(examples), graph.size, total)
        return float((replayed - expected).abs().max() / expected.abs().max())

    @staticmethod
    def _sum(gradients: list[Gradient], size: int, total: ClippedSum) -> Tensor:
        total.flat.zero_()
        total.add_batch(Gradient.measured_all({parameter: form for parameter, form, _ in gradients}), size)
        return torch.cat(total.segments)


@contextlib.contextmanager
def _unclipped(total: ClippedSum) -> Iterator[None]:
    """Clipping would hide a wrong scale. The sum is left empty."""
    bound = total.bound.clone()
    total.bound.fill_(_NO_CLIPPING)
    try:
        yield
    finally:
        total.bound.copy_(bound)
        total.flat.zero_()


def _tried(run: Pass, examples: Examples, device: torch.device) -> KernelCounter | None:
    """None if the step does not take these values."""
    while True:
        try:
            with contextlib.nullcontext() if device.type == "cpu" else CheckedOnTheCpu(), KernelCounter() as counter:
                run(examples)
        except Retry:
            continue
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        return counter
