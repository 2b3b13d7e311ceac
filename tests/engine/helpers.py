"""Drives the engine by itself, with no Trainer and no start-up checks."""

import warnings

import torch
from torch.utils.data import default_collate

from lightning_dp.engine import ClippedSum, Engine, Examples
from lightning_dp.guards.no_trace.guard import Scope, StateGuard
from tests.helpers import FALLS_BACK, clip_and_sum, example_gradients, relative_error


def clipped_sum(task, dataset, clip, collate=None, mode="auto", precision="32-true"):
    """Of all examples, as one float64 vector. Leaving the fast path warns, as it does in a fit."""
    groups = Examples.group((collate or default_collate)([dataset[index]]) for index in range(len(dataset)))
    if precision == "bf16-true":
        task.bfloat16()
        groups = [group.map_tensors(lambda x: x.bfloat16() if x.is_floating_point() else x) for group in groups]

    def step(batch, is_mapped):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
            return task.loss(task.net, batch)

    engine, guard = Engine(task, step, one_by_one=mode == "one_by_one"), StateGuard(lambda: Scope(task))
    total = ClippedSum([parameter for parameter in task.parameters() if parameter.requires_grad])
    total.restart(torch.full_like(total.bound, clip))
    with guard.step():
        engine.accumulate(groups, total, guard)
    if slow_spots := engine.slow_spots():
        warnings.warn(f"{FALLS_BACK}: {' '.join(slow_spots)}", stacklevel=2)
    return torch.cat([part.flatten().double() for part in total.totals.values()])


def assert_exact(task, dataset, collate=None, oracle_loss=None, tolerance=1e-5, **options):
    """With a clip norm at the median, so that some examples are clipped and some are not."""
    gradients = example_gradients(task, dataset, collate, oracle_loss)
    norms = gradients.norm(dim=1)
    clip = float(norms[norms > 0].median())
    actual = clipped_sum(task, dataset, clip, collate, **options)
    assert relative_error(actual, clip_and_sum(gradients, clip)) < tolerance
