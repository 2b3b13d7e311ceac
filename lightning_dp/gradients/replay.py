"""`compile=True` on CUDA: record a pass as a graph, and replay it with no Python in between.

A graph has fixed shapes, so a physical batch is padded up to one of a few sizes. Padding rows get a factor of exactly
zero. Noise is added later, outside any graph, under a new key each step.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.clipping import ClippedSum, Gradient
from lightning_dp.gradients.examples import Examples
from lightning_dp.gradients.isolation import Retry
from lightning_dp.gradients.tape import Unmappable

# Sizes are rounded up to about this many significant bits, which adds 3% of padding on average.
_SIZE_BITS = 5
_MOST_GRAPHS = 64


class StepInputs(Protocol):
    """Whatever Python values the step depends on. A graph holds them fixed, so it is valid only while they are."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Learn which values the step reads."""

    def key(self) -> Any:
        """Their current state, to compare with `==`."""


def can_record(tensor: Tensor) -> bool:
    return tensor.is_cuda


def padded_size(size: int) -> int:
    step = 1 << max(0, (size * 3 // 2).bit_length() - _SIZE_BITS)
    return -(-size // step) * step


class _Stage:
    """The fixed memory that graphs read their examples from."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        self.capacity = padded_size(examples.size + 8 + 8 * round(examples.size**0.5))
        # Padding repeats real examples, since made-up values could be out of a layer's range.
        self._examples = examples.map_tensors(lambda column: column[:1].repeat_interleave(self.capacity, dim=0))
        self._count = torch.zeros((), dtype=torch.int64, device=device)

    def load(self, examples: Examples) -> None:
        self._count.fill_(examples.size)
        for target, source in zip(self._examples.columns, examples.columns, strict=True):
            if isinstance(target, Tensor) and isinstance(source, Tensor):
                target[: examples.size] = source

    def examples(self, size: int) -> Examples:
        return Examples(self._examples.structure, tuple(column[:size] for column in self._examples.columns), size)

    def present(self, size: int) -> Tensor:
        return torch.arange(size, device=self._count.device) < self._count


class Replay:
    def __init__(self, inputs: StepInputs, gradients: Callable[[Examples, ClippedSum], list[Gradient]]) -> None:
        self._inputs, self._gradients = inputs, gradients
        self._context: Any = None
        self._stages: dict[Hashable, _Stage] = {}
        self._graphs: dict[tuple[Hashable, int], torch.cuda.CUDAGraph] = {}
        self._changes = 0
        #: Why passes are not replayed, once that is known.
        self.obstacle: str | None = None

    def add(self, examples: Examples, total: ClippedSum) -> bool:
        """Add the examples to `total`, or return False and leave that to an ordinary pass."""
        tensors = [column for column in examples.columns if isinstance(column, Tensor)]
        if self.obstacle or not can_record(total.flat) or not all(map(can_record, tensors)):
            return False
        outline, size = (examples.structure, *((t.shape[1:], t.dtype) for t in tensors)), padded_size(examples.size)
        is_steady = self._is_steady(total)
        if (outline, size) not in self._graphs and len(self._graphs) >= _MOST_GRAPHS:
            return False
        if outline not in self._stages:
            self._stages[outline] = _Stage(examples, total.flat.device)
        if size > (stage := self._stages[outline]).capacity:
            del self._stages[outline]
            self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] != outline}
            return False
        stage.load(examples)
        if graph := self._graphs.get((outline, size)):
            graph.replay()
        elif not self._add_on_trial(stage, size, total):
            return False
        elif is_steady and self._inputs.key() == self._context[0]:
            try:
                self._graphs[outline, size] = self._record(stage, size, total)
            except RuntimeError:  # recording runs nothing, so the sum is as the trial left it
                self.obstacle = "CUDA could not record one of its operations"
        return True

    def _is_steady(self, total: ClippedSum) -> bool:
        context = (self._inputs.key(), total.flat.data_ptr(), total.bound.data_ptr())
        if context == self._context:
            self._changes = 0
            return True
        self._context, self._graphs, self._changes = context, {}, self._changes + 1
        if self._changes > 8:
            self.obstacle = "the step reads or writes a Python value that keeps changing, such as `global_step`"
        return False

    def _add_on_trial(self, stage: _Stage, size: int, total: ClippedSum) -> bool:
        """An ordinary pass, which also warms up the kernels and shows whether a recording would hold."""
        try:
            with self._inputs.watching(), _without_waiting_for_the_device():
                gradients = self._gradients(stage.examples(size), total)
        except (PrivacyError, torch.OutOfMemoryError):
            raise
        except Retry:
            return False
        except (Unmappable, Exception):
            self.obstacle = "the step reads values from the GPU, or copies values to it"
            return False
        total.add_batch(gradients, size, stage.present(size))
        return True

    def _record(self, stage: _Stage, size: int, total: ClippedSum) -> torch.cuda.CUDAGraph:
        # Graphs run one at a time and keep no outputs, so they can share their working memory.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            total.add_batch(self._gradients(stage.examples(size), total), size, stage.present(size))
        return graph


@contextlib.contextmanager
def _without_waiting_for_the_device() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
