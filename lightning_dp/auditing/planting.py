"""Puts canaries among the units that the real sampler draws from, and hands their loss to the real engine."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_dp.auditing.canaries import CanaryLayers, CanaryRow
from lightning_dp.core.clip_norms import ClipNorms
from lightning_dp.core.processes import Processes
from lightning_dp.data.loader import PhysicalBatch, PoissonLoader
from lightning_dp.data.population import Population
from lightning_dp.data.rows import Rows
from lightning_dp.engine import Examples
from lightning_dp.errors import PrivacyError
from lightning_dp.strategy.base import PrivateStrategy
from lightning_dp.strategy.lightning_step import LightningStep


@dataclass(frozen=True, kw_only=True)
class _RowsWithCanaries(Rows):
    """The user's rows, then the canaries, then blanks."""

    own_rows: int
    included: np.ndarray

    def examples(self, positions: np.ndarray, pin_memory: bool = False) -> list[Examples]:
        is_own = positions < self.own_rows
        groups = super().examples(positions[is_own], pin_memory)
        if len(added := positions[~is_own] - self.own_rows):
            numbers = added % len(self.included)
            row = CanaryRow(torch.from_numpy(numbers), torch.from_numpy(self.included[numbers] & (numbers == added)))
            groups.append(Examples.from_rows(row, len(numbers)))
        return groups

    def batch(self, positions: np.ndarray) -> Any:
        """Ordinary batches are for start-up checks of the user's step, which knows only the user's rows."""
        return super().batch(positions % self.own_rows)


class _CanaryLoader(PoissonLoader):
    """The batch grows with the population, so that the sample rate and the steps in an epoch stay as they were."""

    def __init__(self, original: Any, processes: Processes, views: int, included: np.ndarray, room: int) -> None:
        own = Population.of(original)
        batch_size = -(-own.batch_size * (own.size + room) // own.size)
        size = -(-own.size * batch_size // own.batch_size)
        self._own = own
        self._own_rows = own.size if own.starts is None else int(own.starts[-1])
        rows = _RowsWithCanaries(**vars(own.rows), own_rows=self._own_rows, included=included)
        added_ends = self._own_rows + np.arange(1, size - own.size + 1)
        starts = None if own.starts is None else np.append(own.starts, added_ends)
        super().__init__(
            original, processes, views, replace(own, rows=rows, size=size, batch_size=batch_size, starts=starts)
        )

    @property
    def rows_in_a_batch(self) -> int:
        return self._own.batch_size * -(-self._own_rows // self._own.size)

    def _open(self, requests: Iterator[Any], *options: Any, **named: Any) -> Iterator[PhysicalBatch]:
        return super()._open((part for request in requests for part in self._by_kind(request)), *options, **named)

    def _by_kind(self, request: Any) -> list[Any]:
        """Units of several rows share a pass only if all rows are alike. Canaries come last."""
        added = int(np.count_nonzero(request.positions >= self._own_rows))
        if request.sizes is None or added in (0, len(request.positions)):
            return [request]
        units = added // request.sizes[-1]  # each has as many rows as there are augmented views
        return [
            request._replace(positions=request.positions[:-added], sizes=request.sizes[:-units], ends_step=False),
            request._replace(positions=request.positions[-added:], sizes=request.sizes[-units:]),
        ]


class _SharedClipNorms(ClipNorms):
    """Assigns the canary layers to the model's groups of parameters, whose clip norms and shares stay as they were."""

    def __init__(self, layers: CanaryLayers, *arguments: Any) -> None:
        self._places = {parameter: place for place, layer in enumerate(layers) for parameter in layer.parameters()}
        super().__init__(*arguments)

    def _sizes(self, parameters: list[Tensor]) -> tuple[Counter[str], list[str]]:
        own = [parameter for parameter in parameters if parameter not in self._places]
        if not own:
            raise PrivacyError("The model has no trainable parameter. Set `requires_grad` on those to train.")
        sizes, owners = super()._sizes(own)
        groups = list(sizes)
        names = dict(zip(own, owners, strict=True)) | {p: groups[k % len(groups)] for p, k in self._places.items()}
        return sizes, [names[parameter] for parameter in parameters]


class Planting(PrivateStrategy):
    """Mixed into the audited strategy. It adds units to the training set, and changes nothing else."""

    #: The secret: which canaries are in.
    included: np.ndarray
    #: The least number of units to add, canaries and blanks together.
    room: int
    layers: CanaryLayers

    def _poisson_loader(self, original: Any, views: int) -> PoissonLoader:
        return _CanaryLoader(original, self, views, self.included, self.room)

    def _user_step(self) -> LightningStep:
        return _StepWithCanaries(self._trainer, super()._user_step().function, self.layers)

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.fit is not None
        policy, model, optimizer = self.policy(self._trainer), self.lightning_module, self.optimizers[0]
        self.fit.training.step.clip_norms = _SharedClipNorms(self.layers, policy, self.record, model, optimizer)

    def layer_shares(self) -> np.ndarray:
        """Each one's part of its group's share of the release. The user's settings decide it, and no data."""
        assert self.fit is not None
        shares = self.fit.training.step.clip_norms.shares.cpu().numpy()
        groups = np.arange(len(self.layers)) % len(shares)
        return shares[groups] / np.bincount(groups)[groups]


class _StepWithCanaries(LightningStep):
    """The user's step, which also knows a canary's loss."""

    def __init__(self, trainer: Trainer, training_step: Callable[..., Any], layers: CanaryLayers) -> None:
        super().__init__(trainer, training_step)
        self._layers = layers

    def run(self, batch: Any, is_mapped: bool) -> Any:
        return self._layers(batch) if type(batch) is CanaryRow else super().run(batch, is_mapped)
