"""Every private Lightning interface that the strategy needs, kept in one place and under test."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_dp.gradients.torch_internals import replaced


def _callers_argument(function: str, argument: str) -> Any:
    """Lightning knows a few things that it does not pass to a strategy in time. Read them where they are."""
    frame = inspect.currentframe()
    while frame is not None:
        in_lightning = frame.f_globals.get("__name__", "").startswith("lightning.pytorch.")
        if in_lightning and frame.f_code.co_name == function and argument in frame.f_locals:
            return frame.f_locals[argument]
        frame = frame.f_back
    return None


def is_processing_train_loader() -> bool:
    """`trainer.training` can be false while the train loader is set up."""
    return _callers_argument("_process_dataloader", "stage") == RunningStage.TRAINING


def devices_were_chosen() -> bool:
    return _callers_argument("__init__", "devices") != "auto"


def checkpoint_to_restore(trainer: Trainer) -> Any:
    """Already in `setup` hooks, which run before Lightning sets `trainer.ckpt_path`."""
    if is_running(trainer):
        return _callers_argument("_run", "ckpt_path")
    return trainer.ckpt_path if trainer._checkpoint_connector._user_managed else None


def loads_weights_only() -> bool | None:
    return _callers_argument("_run", "weights_only")


def is_running(trainer: Trainer) -> bool:
    return _callers_argument("_run", "self") is trainer


def batch_hook(trainer: Trainer, name: str) -> Callable[..., Any] | None:
    """The user's batch-transfer hook of that name, on the data module or the model."""
    owners = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
    return next((getattr(owner, name) for owner in owners if is_overridden(name, owner)), None)


def skip_next_batch_hook(module: LightningModule) -> None:
    """Lightning is about to call `on_before_batch_transfer` itself. It has to run on each example alone instead."""

    def skip(batch: Any, dataloader_idx: int = 0) -> Any:
        del vars(module)["_on_before_batch_transfer"]
        return batch

    vars(module)["_on_before_batch_transfer"] = skip


def next_batch_steps(trainer: Trainer) -> bool:
    """Whether the batch just fetched, and not yet counted, ends with an optimizer step."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    count = progress.current.ready + 1
    return (
        progress.is_last_batch or count == trainer.num_training_batches or count % trainer.accumulate_grad_batches == 0
    )


def steps_per_epoch(trainer: Trainer) -> int:
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def steps_left(trainer: Trainer) -> int | None:
    """How many more optimizer steps the Trainer's limits allow, or None if it has no limit."""
    limits = [] if trainer.max_steps == -1 else [trainer.max_steps - trainer.global_step]
    if trainer.max_epochs not in (None, -1):
        epochs, batches = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress.current
        done = (
            math.ceil(batches.processed / trainer.accumulate_grad_batches) if epochs.started > epochs.processed else 0
        )
        if batches.processed % trainer.accumulate_grad_batches and 0 < batches.processed < trainer.num_training_batches:
            done = max(done - 1, 0)  # in the middle of an accumulation
        limits.append((trainer.max_epochs - epochs.processed) * steps_per_epoch(trainer) - done)  # type: ignore[operator]
    return max(0, min(limits)) if limits else None


def stop_regardless_of_minimums(trainer: Trainer, until: contextlib.ExitStack) -> None:
    """`min_epochs` and `min_steps` override `should_stop`, so lift them until the fit ends."""
    until.enter_context(replaced(trainer.fit_loop, "min_epochs", None))
    until.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))
    trainer.should_stop = True


def training_log(trainer: Trainer) -> Any:
    """What `self.log` calls in every training hook end in: `.log(hook, name, value, ...)`."""
    return trainer.fit_loop.epoch_loop._results


def with_loggers(trainer: Trainer, loggers: list[Any]) -> contextlib.AbstractContextManager[None]:
    return replaced(trainer, "_loggers", loggers)
