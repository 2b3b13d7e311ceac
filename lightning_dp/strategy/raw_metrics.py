"""`log_raw_metrics=True`: one more, ordinary forward pass whose logs and outputs are let through.

Its gradient is never taken, so the weights are as private as without it. The logs are not.
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_dp._compat.patching import replaced
from lightning_dp.engine.single_example import loss_in
from lightning_dp.engine.trees import map_leaves
from lightning_dp.guards.user_step import UserStep


def run_with_logs(module: LightningModule, step: UserStep, batches: list[tuple[Any, int]]) -> Any:
    """Run the physical batches of one step, given with their sizes, and log each value once, as their mean."""
    calls: dict[str, list[tuple[Any, int, tuple, dict]]] = {}
    outputs, size = [], 0

    def collect(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        calls.setdefault(name, []).append((_detached(value), size, args, kwargs))

    with replaced(module, "log", collect):
        for batch, size in batches:
            outputs.append((map_leaves(_detached, step.on_plain_batch(batch)), size))
    for name, parts in calls.items():
        value, _, args, kwargs = parts[-1]
        if not isinstance(value, Metric):
            adds_up = kwargs.get("reduce_fx") in ("sum", torch.sum)
            value = sum(part[0] for part in parts) if adds_up else _mean([part[:2] for part in parts])
        module.log(name, value, *args, **{**kwargs, "batch_size": sum(part[1] for part in parts)})
    losses = [(loss, size) for output, size in outputs if (loss := loss_in(output)) is not None]
    if not losses:
        return None
    last = outputs[-1][0]
    return {**(last if hasattr(last, "keys") else {}), "loss": _mean(losses)}


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _mean(weighted: list[tuple[Any, int]]) -> Any:
    return sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)
