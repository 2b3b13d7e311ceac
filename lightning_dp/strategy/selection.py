"""Whether a checkpoint or a stop was chosen by looking at results. Such a choice depends on the whole plan."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_dp._compat import lightning_internals

# These are known before training.
_NO_RESULTS = (None, "step", "epoch", "privacy/epsilon", "privacy/epsilon_remaining")


def is_chosen_checkpoint(trainer: Trainer, path: Any) -> bool:
    return any(
        getattr(callback, "monitor", None) not in _NO_RESULTS and str(path) in getattr(callback, "best_k_models", ())
        for callback in trainer.checkpoint_callbacks
    )


def is_chosen_stop(trainer: Trainer) -> bool:
    """Any request to stop is taken for one, unless the time is up."""
    timers = [callback for callback in lightning_internals.callbacks(trainer) if isinstance(callback, Timer)]
    seconds_left = [seconds for timer in timers if (seconds := timer.time_remaining()) is not None]
    return trainer.should_stop and all(seconds > 0 for seconds in seconds_left)
