"""`compile=True`: record a pass as a graph, and replay it without vmap, autograd or the user's Python.

A graph has fixed shapes, so a physical batch is padded up to one of a few sizes. Padding rows add exactly zero. Noise
is added later, outside any graph, under a new key each step.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from lightning_dp.engine.clipping import ClippedSum, Gradient
from lightning_dp.engine.examples import Examples
from lightning_dp.engine.isolation import Retry
from lightning_dp.engine.tape import Unmappable
from lightning_dp.errors import PrivacyError

# Sizes are rounded up to about this many significant bits, which adds 3% of padding on average.
_SIZE_BITS = 5
_MOST_GRAPHS = 64

Graph = TypeVar("Graph")

KEEPS_CHANGING = "the step reads or writes a value that keeps changing, such as `global_step`, a file or the clock"


class StepInputs(Protocol):
    """Whatever Python values the step depends on. A graph holds them fixed, so it is valid only while they are."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Learn which values the step reads."""

    def key(self) -> Any:
        """Their current state, to compare with `==`."""


def padded_size(size: int) -> int:
    step = 1 << max(0, (size * 3 // 2).bit_length() - _SIZE_BITS)
    return -(-size // step) * step


class InputBuffer:
    """The fixed memory that graphs read their examples from."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        self.capacity = padded_size(examples.size + 8 + 8 * round(examples.size**0.5))
        # Padding repeats real examples, since made-up values could be out of a layer's range.
        self._examples = examples.map_tensors(lambda column: column[:1].repeat_interleave(self.capacity, dim=0))
        self._count = torch.zeros((), dtype=torch.int64, device=device)
        #: How many rows are not padding.
        self.count = 0

    def load(self, examples: Examples) -> None:
        self.count = examples.size
        self._count.fill_(examples.size)
        for target, source in zip(self._examples.tensors, examples.tensors, strict=True):
            target[: examples.size] = source

    def examples(self, size: int) -> Examples:
        return replace(self._examples, columns=tuple(column[:size] for column in self._examples.columns), size=size)

    def present(self, size: int) -> Tensor:
        return torch.arange(size, device=self._count.device) < self._count


class Replay(ABC, Generic[Graph]):
    """When to record, and when a graph is stale. How to record depends on the device."""

    device_type: str
    #: Why a trial pass failed.
    _looks_at_values: str

    def __init__(self, inputs: StepInputs, gradients: Callable[[Examples, ClippedSum], list[Gradient]]) -> None:
        self._inputs, self._gradients = inputs, gradients
        self._context: Any = None
        self._buffers: dict[Hashable, InputBuffer] = {}
        self._graphs: dict[tuple[Hashable, int], Graph] = {}
        self._changes = 0
        #: Why passes are not replayed, once that is known.
        self.obstacle: str | None = None

    def add(self, examples: Examples, total: ClippedSum) -> bool:
        """Add the examples to `total`, or return False and leave that to an ordinary pass."""
        if self.obstacle or any(t.device.type != self.device_type for t in (total.flat, *examples.tensors)):
            return False
        outline, size = examples.outline, padded_size(examples.size)
        is_steady = self._is_steady(total)
        if (outline, size) not in self._graphs and len(self._graphs) >= _MOST_GRAPHS:
            return False
        if outline not in self._buffers:
            self._buffers[outline] = InputBuffer(examples, total.flat.device)
        if size > (buffer := self._buffers[outline]).capacity:
            del self._buffers[outline]
            self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] != outline}
            return False
        buffer.load(examples)
        if graph := self._graphs.get((outline, size)):
            self._changes = 0
            return self._run(graph, buffer, size, total)
        if not self._add_on_trial(buffer, size, total):
            return False
        # The trial may have changed something, or shown more that the step reads.
        if self._is_steady(total) and is_steady:
            self._changes = 0
            if graph := self._record(buffer, size, total):
                self._graphs[outline, size] = graph
        return True

    def _is_steady(self, total: ClippedSum) -> bool:
        context = (self._inputs.key(), self._held_fixed(total))
        if context == self._context:
            return True
        self._context, self._changes = context, self._changes + 1
        self._forget_graphs()
        if self._changes > 8:
            self.obstacle = KEEPS_CHANGING
        return False

    def _forget_graphs(self) -> None:
        self._graphs = {}

    def _add_on_trial(self, buffer: InputBuffer, size: int, total: ClippedSum) -> bool:
        """An ordinary pass, which also warms up the kernels and shows whether a recording would hold."""
        try:
            with self._inputs.watching():
                gradients = self._trial(buffer.examples(size), total)
        except (PrivacyError, torch.OutOfMemoryError):
            raise
        except Retry:
            return False
        except (Unmappable, Exception):
            self.obstacle = self._looks_at_values
            return False
        self._add_without_padding(gradients, buffer, size, total)
        return True

    def _trial(self, examples: Examples, total: ClippedSum) -> list[Gradient]:
        return self._gradients(examples, total)

    @abstractmethod
    def _held_fixed(self, total: ClippedSum) -> Any:
        """What a graph assumes about the sum, to compare with `==`."""

    @abstractmethod
    def _add_without_padding(
        self, gradients: list[Gradient], buffer: InputBuffer, size: int, total: ClippedSum
    ) -> None: ...

    @abstractmethod
    def _record(self, buffer: InputBuffer, size: int, total: ClippedSum) -> Graph | None:
        """Leaves the sum as it is."""

    @abstractmethod
    def _run(self, graph: Graph, buffer: InputBuffer, size: int, total: ClippedSum) -> bool:
        """Like `add`, for the buffered examples."""
