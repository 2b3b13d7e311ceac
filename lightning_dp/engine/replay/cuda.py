"""Replays a pass and its clipping as a CUDA graph."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from lightning_dp.engine.clipping import ClippedSum, Gradient
from lightning_dp.engine.examples import Examples
from lightning_dp.engine.replay.base import InputBuffer, Replay


class CudaReplay(Replay[torch.cuda.CUDAGraph]):
    """Records each padded batch size, unless the step makes the host wait for the GPU."""

    device_type = "cuda"
    _looks_at_values = "the step reads values from the GPU, or copies values to it"

    def _held_fixed(self, total: ClippedSum) -> Any:
        return total.flat.data_ptr(), total.bound.data_ptr()

    def _trial(self, examples: Examples, total: ClippedSum) -> list[Gradient]:
        with _without_waiting_for_the_device():
            return self._gradients(examples, total)

    def _add_without_padding(
        self, gradients: list[Gradient], buffer: InputBuffer, size: int, total: ClippedSum
    ) -> None:
        total.add_batch(gradients, size, buffer.present(size))

    def _record(self, buffer: InputBuffer, size: int, total: ClippedSum) -> torch.cuda.CUDAGraph | None:
        stream = torch.cuda.current_stream()
        try:
            # Graphs run one at a time and keep no outputs, so they can share their working memory.
            graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                self._add_without_padding(self._gradients(buffer.examples(size), total), buffer, size, total)
        except RuntimeError:  # Recording runs nothing, so the sum is as the trial left it.
            self.obstacle = "CUDA could not record one of its operations"
            return None
        finally:
            torch.cuda.set_stream(stream)  # torch stays on the capture's stream if ending the capture fails.
        return graph

    def _run(self, graph: torch.cuda.CUDAGraph, buffer: InputBuffer, size: int, total: ClippedSum) -> bool:
        graph.replay()
        return True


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
