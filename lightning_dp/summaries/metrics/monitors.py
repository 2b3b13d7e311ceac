"""Lets Lightning's `EarlyStopping` and `ModelCheckpoint` watch a noised metric.

They judge each release once, and take it for better only if it beats their best by more than the noise. Neither has a
hook for that, so methods of theirs are shadowed while the fit lasts.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from lightning_dp.strategy.withholding import shadowed


class Monitor:
    """Stands between one metric and one callback that watches it."""

    def __init__(self, watcher: EarlyStopping | ModelCheckpoint) -> None:
        self.watcher: Any = watcher
        self._margin = 0.0
        self._has_news = False

    def tell(self, error: float) -> None:
        """Of a new release. Two releases have independent noise, of about the same size."""
        self._margin, self._has_news = math.sqrt(2) * error, True

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        watcher = self.watcher
        if isinstance(watcher, EarlyStopping):
            methods = {"_run_early_stopping_check": self._stopping_check}
        else:
            methods = {"_save_topk_checkpoint": self._save_if_best, "check_monitor_top_k": self._is_in_top}
        with shadowed(watcher, **methods):
            yield

    def _own(self, name: str) -> Callable[..., Any]:
        return getattr(type(self.watcher), name).__get__(self.watcher)

    @property
    def _signed_margin(self) -> float:
        return self._margin if self.watcher.mode == "max" else -self._margin

    def _stopping_check(self, trainer: Trainer) -> None:
        if self._has_news:
            self._has_news = False
            with shadowed(self.watcher, min_delta=max(self.watcher.min_delta, self._signed_margin, key=abs)):
                self._own("_run_early_stopping_check")(trainer)

    def _save_if_best(self, trainer: Trainer, candidates: dict[str, Tensor]) -> None:
        """Weights that were not measured score NaN, which Lightning keeps only until it has something better."""
        unmeasured = {} if self._has_news else {self.watcher.monitor: torch.tensor(math.nan)}
        self._has_news = False
        self._own("_save_topk_checkpoint")(trainer, candidates | unmeasured)

    def _is_in_top(self, trainer: Trainer, current: Tensor) -> bool:
        return self._own("check_monitor_top_k")(trainer, current - self._signed_margin)
