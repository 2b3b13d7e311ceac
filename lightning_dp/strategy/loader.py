"""Poisson batches from the user's DataLoader.

Lightning's loop is handed tickets, not data. The strategy draws a batch when it takes a step, so the sample never
reaches a hook, a worker that reads ahead books nothing, and a large batch is in memory one physical batch at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, Dataset

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients import Examples
from lightning_dp.mechanism import SecretRandom, poisson_sample
from lightning_dp.strategy.lightning_internals import spare_from_batch_hook
from lightning_dp.strategy.population import Population

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class Ticket:
    """Stands for one batch of a `PoissonLoader`."""

    def __init__(self, loader: "PoissonLoader") -> None:
        self.loader = loader

    def __getitem__(self, key: Any) -> NoReturn:
        raise PrivacyError(
            "`trainer.train_dataloader` yields no data in private training, since ε does not cover what is read "
            "outside `training_step`. For a statistic of the training data, use `lightning_dp.private_mean`."
        )


@dataclass(frozen=True)
class PhysicalBatch:
    groups: list[Examples]
    size: int
    #: The same units as an ordinary batch, only if raw metrics are logged.
    plain: Any
    ends_step: bool

    def pin_memory(self) -> "PhysicalBatch":
        return replace(self, groups=[examples.map_tensors(torch.Tensor.pin_memory) for examples in self.groups])


class _Fetcher(Dataset):
    def __init__(self, population: Population, with_plain: bool, pin_memory: bool) -> None:
        self.population, self.with_plain, self.pin = population, with_plain, pin_memory

    def __getitem__(self, request: tuple[np.ndarray, bool]) -> PhysicalBatch:
        units, ends_step = request
        plain = self.population.batch(units) if self.with_plain and len(units) else None
        return PhysicalBatch(self.population.examples(units, self.pin), len(units), plain, ends_step)


def _start_worker(dataset: Any, user_init: Any, worker_id: int) -> None:
    """Workers should see the user's dataset in `get_worker_info()`, not our wrapper."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)  # it is frozen
    if user_init is not None:
        user_init(worker_id)


def _unchanged(batch: PhysicalBatch) -> PhysicalBatch:
    return batch


class PoissonLoader:
    def __init__(self, original: Any, module: LightningModule, accumulation: int) -> None:
        self.population = Population.of(original)
        self.accumulation = accumulation
        self.logical_batch_size = self.population.batch_size * accumulation
        self._original, self._module = original, module
        self._stream: Iterator[PhysicalBatch] | None = None

    def __getattr__(self, name: str) -> Any:
        """User code reads `trainer.train_dataloader.dataset` and the like."""
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __len__(self) -> int:
        return math.ceil(self.population.size / self.logical_batch_size) * self.accumulation

    def __iter__(self) -> Iterator[Ticket]:
        if not self._original.persistent_workers:
            self.close()  # new workers see what the last epoch changed in the dataset
        return self._tickets()

    def _tickets(self) -> Iterator[Ticket]:
        ticket = Ticket(self)
        for _ in range(len(self)):
            spare_from_batch_hook(self._module, ticket)
            yield ticket

    def draw(
        self, rate: float, random: SecretRandom, physical_size: int | None, with_plain: bool
    ) -> Iterator[PhysicalBatch]:
        """One Poisson sample, in physical batches. An empty sample is one empty batch."""
        if (stream := self._stream) is None:
            stream = self._open(self._requests(rate, random, physical_size), with_plain)
        self._stream = None  # a sample that is abandoned half-way must not run into the next
        while not (batch := next(stream)).ends_step:
            yield batch
        self._stream = stream
        yield batch

    def close(self) -> None:
        self._stream = None

    def _requests(self, rate: float, random: SecretRandom, limit: int | None) -> Iterator[tuple[np.ndarray, bool]]:
        while True:
            sample = poisson_sample(self.population.size, rate, random)
            *first, last = np.array_split(sample, math.ceil(len(sample) / limit)) if limit and len(sample) else [sample]
            yield from ((part, False) for part in first)
            yield last, True

    def _open(self, requests: Iterator[tuple[np.ndarray, bool]], with_plain: bool) -> Iterator[PhysicalBatch]:
        if self.population.is_in_tensors or not self._original.num_workers:
            return map(_Fetcher(self.population, with_plain, self._module.device.type == "cuda").__getitem__, requests)
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        options["worker_init_fn"] = partial(_start_worker, self._original.dataset, options["worker_init_fn"])
        fetcher = _Fetcher(self.population, with_plain, pin_memory=False)
        options |= {"batch_size": None, "sampler": requests, "collate_fn": _unchanged}
        return iter(DataLoader(fetcher, **options))
