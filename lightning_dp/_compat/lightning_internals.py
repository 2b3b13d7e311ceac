"""Every private Lightning interface that the strategy needs, kept in one place and under test."""

import contextlib
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_dp._compat.torch_internals import replaced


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


def train_loader_before_sampler_injection() -> Any:
    """Under DDP, Lightning has by now swapped in a sampler that pads the shards and hides the user's."""
    return _callers_argument("setup_data", "dl")


def validation_loaders_as_given(trainer: Trainer) -> list[Any]:
    """Lightning's own are padded across processes, and are not made without a `validation_step`."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    loaders = source.dataloader() if source.is_defined() else []
    loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def wrap_launch(strategy: Any, wrapper: Callable[..., Any]) -> None:
    strategy._launcher.launch = partial(wrapper, strategy._launcher.launch)


def requeue_signal(trainer: Trainer) -> int | None:
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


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


def is_running_everywhere(trainer: Trainer) -> bool:
    """`prepare_data` runs in one process of each node only."""
    return is_running(trainer) and _callers_argument("prepare_data", "self") is None


def batch_hook(trainer: Trainer, name: str) -> Callable[..., Any] | None:
    """The user's batch-transfer hook of that name, on the data module or the model."""
    owners = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
    return next((getattr(owner, name) for owner in owners if is_overridden(name, owner)), None)


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's own list, which its type does not declare."""
    return vars(trainer)["callbacks"]


def spare_from_batch_hook(module: LightningModule, spared: object) -> None:
    """Lightning is about to call `on_before_batch_transfer` itself. It has to run on each example alone instead."""

    def hook(batch: Any, dataloader_idx: int = 0) -> Any:
        del vars(module)["_on_before_batch_transfer"]
        return batch if batch is spared else module._on_before_batch_transfer(batch, dataloader_idx)

    vars(module)["_on_before_batch_transfer"] = hook


def accumulates(trainer: Trainer) -> bool:
    """Whether the current batch ends with no optimizer step."""
    return trainer.fit_loop._should_accumulate()


def steps_per_epoch(trainer: Trainer) -> int:
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def steps_left(trainer: Trainer) -> int | None:
    """At the start of training: how many optimizer steps the Trainer's limits allow, or None if it has no limit."""
    limits = [] if trainer.max_steps == -1 else [trainer.max_steps - trainer.global_step]
    if (epochs := _epochs_left(trainer)) is not None:
        limits.append(epochs * steps_per_epoch(trainer) - _steps_of_resumed_epoch(trainer))
    return max(0, min(limits)) if limits else None


def is_last_step(trainer: Trainer) -> bool:
    """At the end of a batch: whether the Trainer's limits end the fit here."""
    ends_epoch = trainer.fit_loop.epoch_loop._num_ready_batches_reached()
    return trainer.global_step == trainer.max_steps or (ends_epoch and _epochs_left(trainer) == 1)


def _processed(progress: Any) -> int:
    return progress.current.processed


def _epochs_left(trainer: Trainer) -> int | None:
    limit = trainer.max_epochs
    return None if limit is None or limit == -1 else limit - _processed(trainer.fit_loop.epoch_progress)


def _steps_of_resumed_epoch(trainer: Trainer) -> int:
    loop = trainer.fit_loop.epoch_loop
    batches = _processed(loop.batch_progress) if loop.restarting else 0
    if batches < trainer.num_training_batches:
        return batches // trainer.accumulate_grad_batches
    if loop.restarted_on_train_batch_end:  # Lightning has moved on to the next epoch
        return 0
    # It goes back into the finished epoch to validate, and takes one more step if no validation is due.
    return steps_per_epoch(trainer) - (not loop._should_check_val_epoch())


def stop_regardless_of_minimums(trainer: Trainer, until: contextlib.ExitStack) -> None:
    """`min_epochs` and `min_steps` override `should_stop`, so lift them until the fit ends."""
    until.enter_context(replaced(trainer.fit_loop, "min_epochs", None))
    until.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))
    trainer.should_stop = True


def training_log(trainer: Trainer) -> Any:
    """What `self.log` calls in every training hook end in: `.log(hook, name, value, ...)`."""
    return trainer.fit_loop.epoch_loop._results


def latest_metrics(trainer: Trainer) -> list[dict[str, Any]]:
    """The dicts behind `callback_metrics`, `logged_metrics` and `progress_bar_metrics`."""
    connector = trainer._logger_connector
    return [connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics]


def with_loggers(trainer: Trainer, loggers: list[Any]) -> contextlib.AbstractContextManager[None]:
    return replaced(trainer, "_loggers", loggers)
