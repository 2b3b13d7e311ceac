"""Tells from a few rows whether a position in the dataset means the same unit in another process, or later."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dp.data.population import Population
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.trees import flatten
from lightning_dp.errors import PrivacyError

_ROWS, _VALUES_PER_TENSOR = 32, 64
# Preprocessing may round differently on different machines.
_TOLERANCE = 0.02

#: For each tensor of a row, by its place in the row: some of its values in each of the rows.
Fingerprint = dict[int, list[np.ndarray]]


def fingerprint(population: Population, device: torch.device) -> Fingerprint:
    """Without the tensors that differ on a second look, as under augmentation with a generator of its own."""
    sample, again = (_sample(population, device) for _ in range(2))
    return {place: values for place, values in sample.items() if alike({place: values}, again)}


def alike(first: Fingerprint, second: Fingerprint) -> bool:
    """In the tensors that both have."""
    return all(
        len(first[place]) == len(second[place])
        and all(
            a.shape == b.shape and np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(a) + 1e-6
            for a, b in zip(first[place], second[place], strict=True)
        )
        for place in first.keys() & second.keys()
    )


class StableOrder:
    """Cyclic sampling keeps a position's turns apart. That keeps a unit's apart only while the unit stays in place."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._epoch = device, -1
        self._first: Fingerprint | None = None

    def refuse_if_changed(self, population: Population, epoch: int) -> None:
        """It looks once in each epoch."""
        if self._epoch == epoch:
            return
        self._epoch, device = epoch, self._device
        if self._first is None:
            self._first = fingerprint(population, device)
        elif not alike(self._first, _sample(population, device)):
            raise PrivacyError(
                "The dataset's rows have changed or moved since the first step, and correlated noise needs each to "
                "keep its place. Leave shuffling to the DataLoader, or use `bands=1`."
            )


def _sample(population: Population, device: torch.device) -> Fingerprint:
    sample: Fingerprint = {}
    with seeded(0, device):
        for position in np.linspace(0, population.size - 1, _ROWS).astype(np.int64)[:, None]:
            leaves: list[Any] = []
            flatten(population.rows.batch(position), leaves)
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    flat = leaf.detach().to_dense().flatten()
                    values = flat[:: len(flat) // _VALUES_PER_TENSOR + 1].cpu().double().nan_to_num(0, 0, 0)
                    sample.setdefault(place, []).append(values.numpy())
    return sample
