"""Tries the step on a few examples before step 1, to choose its route or refuse it. Nothing is kept or quoted."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients import ClippedSum, Engine
from lightning_dp.gradients.coupling import (
    Rehearsal,
    differ,
    refuse_batch_writes,
    refuse_carried_state,
    refuse_coupled_loss,
)
from lightning_dp.strategy.population import Population
from lightning_dp.strategy.user_step import UserStep
from lightning_dp.strategy.withholding import Withholding


def rehearse(
    module: nn.Module,
    engine: Engine,
    step: UserStep,
    population: Population,
    parameters: list[Tensor],
    withholding: Withholding,
    physical_size: int,
    raw_metrics: bool,
) -> None:
    units = np.unique(np.linspace(0, population.size - 1, 32 if physical_size >= 4 else 7).astype(np.int64))

    def try_examples() -> None:
        total = ClippedSum(parameters)  # never read, and gone before the checks below need the memory
        for part in np.array_split(units[:8], -(-8 // physical_size)):
            engine.accumulate(map(step.ready, population.rows.examples(part)), total, keep_state=False)

    _sparing_the_batch_axis_if_needed(try_examples, engine, step)

    rehearsal = Rehearsal(module, lambda rows: step.on_plain_batch(population.rows.batch(np.array(rows))), parameters)
    rows = units.tolist()
    if raw_metrics:
        refuse_batch_writes(rehearsal, rows)
    if engine.guard.has_written:
        refuse_carried_state(rehearsal, rows)
    if engine.guard.has_written_after_reading:
        _refuse_stalled_state(rehearsal, rows)
    if withholding.has_starved_metrics:
        _refuse_metric_in_loss(rehearsal, rows, withholding)
    if population.batch_size > 1 or population.starts is not None:  # otherwise examples are alone without privacy too
        refuse_coupled_loss(rehearsal, rows, pad_alike=population.rows.collate is not default_collate)


def _sparing_the_batch_axis_if_needed(attempt: Callable[[], None], engine: Engine, step: UserStep) -> None:
    """Code written for real batches often fails on a batch of one only because of a bare `squeeze()`."""
    try:
        return attempt()
    except (PrivacyError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        step.keeps_first_axis = True
        engine.map_again()
    try:
        return attempt()
    except PrivacyError:
        raise
    except Exception:
        step.keeps_first_axis = False
    return attempt()  # that was not the cause, so show the step's own error


def _refuse_stalled_state(rehearsal: Rehearsal, rows: list[int]) -> None:
    row = rows[:1]
    first, again, second = rehearsal.last_loss(row), rehearsal.last_loss(row), rehearsal.last_loss(row, row)
    if differ(first, second) and not differ(first, again):
        raise PrivacyError(
            "The loss depends on an attribute that `training_step` updates. Off the fast path that update could hold "
            "private data, so it would be dropped. Use `self.global_step`, or update it in `on_train_batch_end`."
        )


def _refuse_metric_in_loss(rehearsal: Rehearsal, rows: list[int], withholding: Withholding) -> None:
    withheld_value, losses = withholding.metric_value, []
    for withholding.metric_value in (0.25, 0.25, 0.5):
        losses.append(rehearsal.last_loss(rows[:1]))
    withholding.metric_value = withheld_value
    if differ(*losses[1:]) and not differ(*losses[:2]):
        raise PrivacyError(
            "The loss uses the value of a torchmetrics object, whose state would record private data. "
            "Compute that term with `torchmetrics.functional`."
        )
