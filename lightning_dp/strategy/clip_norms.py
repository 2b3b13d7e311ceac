"""The clip norm and noise share of each group of parameters, as the callbacks set them and releases move them."""

from collections import Counter

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_dp.callbacks import AdaptiveClipping, AutomaticClipping, InitialClipNorm, LayerNoise
from lightning_dp.callbacks.layer_noise import Allocation
from lightning_dp.engine import ClippedSum
from lightning_dp.errors import PrivacyError
from lightning_dp.strategy.parameter_groups import REST, group_names, optimized
from lightning_dp.strategy.settings import WHOLE_MODEL, Record


class ClipNorms:
    """`values` and `shares` have an entry for each of `names`: the groups that have something to train now."""

    def __init__(self, trainer: Trainer, max_grad_norm: float, record: Record) -> None:
        self._trainer, self._max_grad_norm, self._record = trainer, float(max_grad_norm), record
        self._layers = LayerNoise.of(trainer)
        self._stability = automatic.stability if (automatic := AutomaticClipping.of(trainer)) else None
        self.tracking = adaptive.tracking if (adaptive := AdaptiveClipping.of(trainer)) else None
        self._is_learned = bool(self.tracking or InitialClipNorm.of(trainer))
        self._has_moved = False
        self.names: list[str] = []
        self.values = self.shares = self._tensor([])
        # What is frozen now may be trained later, and a missing entry should not wait until then to be refused.
        self._first_values(self._sizes(optimized(trainer))[0])

    @property
    def overall(self) -> Tensor:
        """The most that one example's whole gradient can measure."""
        return self.values.norm() if self.names else self._tensor([self._max_grad_norm])[0]

    def regroup(self, trainable: list[Tensor]) -> ClippedSum:
        """Settle the groups for these parameters, and return a sum that clips by them."""
        self.remember()
        sizes, owners = self._sizes(trainable)
        values, shares = self._first_values(sizes)
        learned = self._record.clip_norms if self._is_learned else {}
        self.names = list(sizes)
        self.values = self._tensor([learned.get(name, values[name]) for name in sizes])
        self.shares = self._tensor([shares[name] for name in sizes])
        numbers = {name: number for number, name in enumerate(sizes)}
        return ClippedSum(trainable, [numbers[name] for name in owners], self._stability)

    def follow(self, unclipped: Tensor) -> None:
        assert self.tracking is not None
        self.values = self.tracking.next_clip_norm(self.values, unclipped)
        self._has_moved = True

    def start_from(self, estimates: Tensor) -> None:
        self.values = estimates.to(self.values)
        self._record.clip_norms = dict(zip(self.names, estimates.tolist(), strict=True))

    def remember(self) -> None:
        if self._has_moved:  # a value that was never learned must not pass for an estimate
            self._record.clip_norms = self._record.clip_norms | dict(zip(self.names, self.values.tolist(), strict=True))

    def _sizes(self, parameters: list[Tensor]) -> tuple[Counter[str], list[str]]:
        """How many weights each group has, and each parameter's group."""
        names = group_names(self._trainer, self._layers.groups) if self._layers else {}
        owners = [names.get(parameter, REST if self._layers else WHOLE_MODEL) for parameter in parameters]
        sizes: Counter[str] = Counter()
        for parameter, name in zip(parameters, owners, strict=True):
            sizes[name] += max(1, parameter.numel())
        return sizes, owners

    def _first_values(self, sizes: Counter[str]) -> tuple[dict[str, float], dict[str, float]]:
        layers = self._layers or LayerNoise()
        norms = _allocated("clip_norms", layers.clip_norms, sizes)
        if isinstance(layers.clip_norms, str):
            norms = {name: self._max_grad_norm * share**0.5 for name, share in norms.items()}
        return norms, _allocated("shares", layers.shares, sizes)

    def _tensor(self, values: list[float]) -> Tensor:
        device = self._trainer.lightning_module.device
        return torch.tensor(values, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)


def _allocated(argument: str, allocation: Allocation, sizes: Counter[str]) -> dict[str, float]:
    if isinstance(allocation, str):
        return {name: size / sizes.total() if allocation == "size" else 1 / len(sizes) for name, size in sizes.items()}
    for name in sizes.keys() - allocation.keys():
        which = "the parameters that no other name covers" if name == REST else "one of its groups"
        raise PrivacyError(f"`LayerNoise` has no `{argument}` entry for {name!r}, which is {which}. Add one.")
    return allocation
