"""The callback that the strategy adds to log `privacy/*` and to halt at the end of the plan."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_dp._compat import lightning_internals
from lightning_dp.accounting.earlier_runs import spent_by
from lightning_dp.strategy.fit import PrivateFit

_EPSILON = "privacy/epsilon"
_PROGRESS_BAR_SECONDS = 10


class PrivacyProgress(Callback):
    def __init__(self, current_fit: Callable[[], PrivateFit | None]) -> None:
        self._current_fit = current_fit
        self._shown_at = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._shown_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        fit = self._current_fit()
        assert fit is not None
        if fit.is_over and not lightning_internals.is_last_step(trainer):
            fit.halt()
        if any(_names_files_by_privacy(checkpoint, trainer) for checkpoint in trainer.checkpoint_callbacks):
            self._refresh(trainer)
        if trainer.progress_bar_callback and time.monotonic() - self._shown_at > _PROGRESS_BAR_SECONDS:
            trainer.progress_bar_metrics[_EPSILON] = _values(fit)[_EPSILON]
            self._shown_at = time.monotonic()
        if not lightning_internals.accumulates(trainer):
            fit.signals.deliver()

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Several processes may have different numbers of batches, so they have no such point in common.
        if (fit := self._current_fit()) and trainer.world_size == 1:
            fit.signals.deliver()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if fit := self._current_fit():
            fit.signals.deliver()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refresh(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._current_fit()
        assert fit is not None
        for name, value in () if trainer.barebones else _values(fit).items():
            # Every process has the same value. Lightning would warn about each one that is not synchronised.
            pl_module.log(name, value, prog_bar=name == _EPSILON, sync_dist=True, reduce_fx="max")
        fit.unclipped_fractions.clear()
        fit.trail.note(fit.ledger)
        self._shown_at = time.monotonic()

    def _refresh(self, trainer: Trainer) -> None:
        """A checkpoint that is saved within an epoch would otherwise see the previous epoch's ε."""
        if fit := self._current_fit():
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in _values(fit).items()})


def _names_files_by_privacy(checkpoint: Any, trainer: Trainer) -> bool:
    every = getattr(checkpoint, "_every_n_train_steps", 0)
    return (
        bool(every) and trainer.global_step % every == 0 and "privacy/" in f"{checkpoint.filename}{checkpoint.monitor}"
    )


def _values(fit: PrivateFit) -> dict[str, float]:
    epsilon, budget = fit.ledger.epsilon(), fit.plan.budget
    earlier_epsilon, earlier_delta = spent_by(fit.ledger.earlier_runs)
    values = {
        _EPSILON: earlier_epsilon + epsilon,
        "privacy/delta": earlier_delta + fit.plan.delta,
        "privacy/epsilon_remaining": max(0.0, budget.epsilon - epsilon) if budget else math.inf,
        "privacy/noise_multiplier": fit.plan.schedule.sigma(max(0, fit.ledger.steps - 1)),
        "privacy/max_grad_norm": float(fit.clip_norms.overall),
    }
    if budget and budget.phases:
        values["privacy/phase"] = fit.plan.schedule.phase(fit.ledger.steps - 1) + 1.0
    if len(fit.clip_norms.names) > 1 and fit.clip_norms.tracking:
        each = zip(fit.clip_norms.names, fit.clip_norms.values.tolist(), strict=True)
        values |= {f"privacy/max_grad_norm/{name}": value for name, value in each}
    if fit.unclipped_fractions:
        values["privacy/clipped_fraction"] = float((1 - torch.stack(fit.unclipped_fractions).mean()).clamp(0, 1))
    return values
