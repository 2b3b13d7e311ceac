"""How much memory a model's activation checkpointing would save. Private training then saves as much."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp._compat.torch_internals import checkpoints_as
from lightning_dp.engine.isolation import address


def share_kept_by_checkpointing(model: nn.Module, forward: Callable[[], Any]) -> float | None:
    """The share of a pass's activations that are in memory at once, or None if nothing is checkpointed.

    Those are the ones outside all checkpointed regions, and those of the largest region. This pass keeps none.
    """
    weights = {address(parameter) for parameter in model.parameters()}
    saved: Counter[int] = Counter()
    regions = depth = 0

    @contextlib.contextmanager
    def region() -> Iterator[None]:
        nonlocal regions, depth
        regions, depth = regions + (depth == 0), depth + 1
        try:
            yield
        finally:
            depth -= 1

    def count(tensor: Tensor) -> None:
        saved[regions if depth else 0] += 0 if address(tensor) in weights else tensor.numel() * tensor.itemsize

    with checkpoints_as(region), torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        forward()
    if not regions or not saved.total():
        return None
    return (saved[0] + max(saved[number] for number in range(1, regions + 1))) / saved.total()
