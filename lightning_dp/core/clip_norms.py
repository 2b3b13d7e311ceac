"""The clip norm and noise share of each group of parameters, as the policy sets them and releases move them."""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.core.parameter_groups import REST, WHOLE_MODEL, Grouping, optimized
from lightning_dp.core.policy import Policy
from lightning_dp.core.record import RunRecord


class ClipNorms:
    """`values` and `shares` have an entry for each of `names`: the groups that have something to train now."""

    def __init__(self, policy: Policy, record: RunRecord, model: nn.Module, optimizer: Optimizer) -> None:
        self._policy, self._record, self._model, self._optimizer = policy, record, model, optimizer
        self._has_moved = False
        self.names: list[str] = []
        self.values = self.shares = self._tensor([])
        # What is frozen now may be trained later, and a missing entry should not wait until then to be refused.
        self._first_values(self._sizes(optimized(optimizer))[0])

    @property
    def overall(self) -> float:
        """The most that one example's whole gradient can measure."""
        return float(self.values.norm() if self.names else self._policy.settings.max_grad_norm)

    def regroup(self, trainable: list[Tensor]) -> list[int]:
        """Settle the groups for these parameters. Returns each one's group, as a place in `names`."""
        self.remember()
        sizes, owners = self._sizes(trainable)
        values, shares = self._first_values(sizes)
        learned = self._record.clip_norms if self._policy.adaptive_clipping or self._policy.initial_clip_norm else {}
        self.names = list(sizes)
        self.values = self._tensor([learned.get(name, values[name]) for name in sizes])
        self.shares = self._tensor([shares[name] for name in sizes])
        places = {name: place for place, name in enumerate(sizes)}
        return [places[name] for name in owners]

    def move_to(self, values: Tensor) -> None:
        """They must follow from releases alone."""
        self.values, self._has_moved = values.to(self.values), True

    def remember(self) -> None:
        if self._has_moved:  # A value that was never learned must not pass for an estimate.
            self._record.clip_norms = self._record.clip_norms | dict(zip(self.names, self.values.tolist(), strict=True))

    def _sizes(self, parameters: list[Tensor]) -> tuple[Counter[str], list[str]]:
        """How many weights each group has, and each parameter's group."""
        grouping = self._policy.grouping
        names = grouping.names(self._model, self._optimizer) if grouping else {}
        owners = [names.get(parameter, REST if grouping else WHOLE_MODEL) for parameter in parameters]
        sizes: Counter[str] = Counter()
        for parameter, name in zip(parameters, owners, strict=True):
            sizes[name] += max(1, parameter.numel())
        return sizes, owners

    def _first_values(self, sizes: Counter[str]) -> tuple[dict[str, float], dict[str, float]]:
        return (self._policy.grouping or Grouping()).allocate(sizes, float(self._policy.settings.max_grad_norm))

    def _tensor(self, values: list[float]) -> Tensor:
        device = next(self._model.parameters(), torch.empty(0)).device
        return torch.tensor(values, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
