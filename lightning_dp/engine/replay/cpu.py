"""Replays a pass on the CPU as a list of kernels. Clipping then runs as ever, on the rows that are not padding.

A pass is recorded on made-up examples, so a recording cannot hold training data. It is used only if, on real examples,
it gives the very numbers that an ordinary pass does.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.engine.arithmetic import ieee_float32
from lightning_dp.engine.branches import Randomness
from lightning_dp.engine.clipping import ClippedSum, Gradient
from lightning_dp.engine.examples import Examples
from lightning_dp.engine.isolation import Retry
from lightning_dp.engine.replay.base import KEEPS_CHANGING, InputBuffer, Replay, StepInputs, padded_size
from lightning_dp.engine.replay.recording import Recording, Unrecordable
from lightning_dp.engine.tape import Unmappable
from lightning_dp.engine.trees import flatten

# Where the average kernel writes more than this, padding costs about as much as Python does.
_MOST_BYTES_A_KERNEL = 1 << 20
# A size is recorded once it has come this often, so that rare sizes and short runs cost nothing. Up to ten times
# as often as kernels near that limit, since a replay then saves less.
_SIGHTINGS = 10
# Recording takes about as long as this many replays save.
_BREAK_EVEN = 30


class _Graph(NamedTuple):
    """A recorded pass for one padded batch size."""

    recording: Recording
    #: Those that it gives gradients for.
    parameters: list[Tensor]

    def gradients(self, examples: Examples) -> list[Gradient]:
        with ieee_float32():  # A recording does not show which products are part of a norm, so all are exact.
            outputs = self.recording(examples.tensors)
        return [Gradient(parameter, *output) for parameter, output in zip(self.parameters, outputs, strict=True)]


class CpuReplay(Replay[_Graph]):
    """Records the batch sizes that are common, as long as Python takes more of a pass than arithmetic does."""

    device_type = "cpu"
    _looks_at_values = "the step reads values of the batch into Python, or has a shape that depends on them"

    def __init__(self, inputs: StepInputs, gradients: Callable[[Examples, ClippedSum], list[Gradient]]) -> None:
        super().__init__(inputs, gradients)
        #: For each outline, the size from which ordinary passes are as quick.
        self._too_large: dict[Hashable, float] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._sightings_needed: float = _SIGHTINGS
        self._replays = self._times_wasted = 0

    def add(self, examples: Examples, total: ClippedSum) -> bool:
        outline, size = examples.outline, padded_size(examples.size)
        self._sightings[outline, size] += 1
        is_rare = (outline, size) not in self._graphs and self._sightings[outline, size] < self._sightings_needed
        if is_rare or size >= self._too_large.get(outline, math.inf):
            return False
        return super().add(examples, total)

    def _held_fixed(self, total: ClippedSum) -> Any:
        return [(id(parameter), parameter.data_ptr()) for parameter in total.parameters]

    def _forget_graphs(self) -> None:
        if self._graphs:
            self._times_wasted = self._times_wasted + 1 if self._replays < _BREAK_EVEN * len(self._graphs) else 0
        if self._times_wasted > 2:
            self.obstacle = KEEPS_CHANGING
        self._replays = 0
        super()._forget_graphs()

    def _add_without_padding(
        self, gradients: list[Gradient], buffer: InputBuffer, size: int, total: ClippedSum
    ) -> None:
        if buffer.count < size:
            rows = slice(buffer.count)
            gradients[:] = [
                Gradient(p, form.select(rows), norms and norms.select(rows)) for p, form, norms in gradients
            ]
        total.add_batch(gradients, buffer.count)

    def _run(self, graph: _Graph, buffer: InputBuffer, size: int, total: ClippedSum) -> bool:
        try:
            gradients = graph.gradients(buffer.examples(size))
        except (RuntimeError, IndexError):  # An ordinary pass will raise the error again, from the user's own line.
            return False
        self._replays += 1
        self._add_without_padding(gradients, buffer, size, total)
        return True

    def _record(self, buffer: InputBuffer, size: int, total: ClippedSum) -> _Graph | None:
        examples, randomness = buffer.examples(size), Randomness(total.flat.device)
        try:
            graph = self._on_made_up(examples, total)
            if (load := graph.recording.bytes / graph.recording.kernels / _MOST_BYTES_A_KERNEL) > 1:
                self._too_large[examples.outline] = size / load / 2
                return None
            self._sightings_needed = _SIGHTINGS * max(1, 10 * load)
            randomness.restore()
            replayed = graph.gradients(examples)
            randomness.restore()
            if _are_identical(replayed, self._gradients(examples, total)):
                return graph
            self.obstacle = "a recording of the step does not give the step's own result"
        except Unrecordable as cause:
            self.obstacle = str(cause)
        except (Retry, Unmappable, Exception):
            self.obstacle = "one of its operations could not be recorded"
        finally:
            randomness.restore()
        return None

    def _on_made_up(self, examples: Examples, total: ClippedSum) -> _Graph:
        try:
            return self._on_constant(1, examples, total)
        except (RuntimeError, IndexError):  # An index of 1 is out of range for a table with one row.
            return self._on_constant(0, examples, total)

    def _on_constant(self, value: int, examples: Examples, total: ClippedSum) -> _Graph:
        made_up = examples.map_tensors(partial(torch.full_like, fill_value=value))
        parameters: list[Tensor] = []

        def forms_and_norms() -> list[tuple[Any, ...]]:
            gradients = self._gradients(made_up, total)
            parameters.extend(gradient.parameter for gradient in gradients)
            return [gradient[1:] for gradient in gradients]

        return _Graph(Recording(forms_and_norms, made_up.tensors), parameters)


def _are_identical(first: list[Gradient], second: list[Gradient]) -> bool:
    ours: list[Any] = []
    theirs: list[Any] = []
    return flatten(first, ours) == flatten(second, theirs) and all(
        a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True) if isinstance(a, Tensor) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )
