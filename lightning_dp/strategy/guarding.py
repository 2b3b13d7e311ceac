"""Tells the state guard where, in a Trainer, a step can leave something."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import Dataset

from lightning_dp._compat import lightning_internals
from lightning_dp.guards.no_trace.guard import Scope, StateGuard
from lightning_dp.guards.no_trace.reach import is_users_kind


def guard_for(trainer: Trainer) -> StateGuard:
    datasets_of = cache(lambda loader: list(_datasets(getattr(loader, "dataset", None))))

    def scope() -> Scope:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        parts = [part for part in (vars(trainer)["datamodule"], *lightning_internals.callbacks(trainer)) if part]
        own = [part for part in parts if is_users_kind(type(part))]
        return Scope(
            trainer.lightning_module,
            others=[*own, *trainer.optimizers, *schedulers, *lightning_internals.latest_metrics(trainer)],
            shallow=[trainer, *(part for part in parts if not is_users_kind(type(part)))],
            outside=datasets_of(trainer.train_dataloader),
        )

    return StateGuard(scope)


def _datasets(dataset: Any) -> Iterator[Any]:
    """The dataset, and those that it wraps."""
    yield dataset
    for value in getattr(dataset, "__dict__", {}).values():
        is_several = isinstance(value, list) and value and isinstance(value[0], Dataset)
        for inner in value if is_several else [value]:
            if isinstance(inner, Dataset) and inner is not dataset:
                yield from _datasets(inner)
