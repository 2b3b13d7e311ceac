"""A quantile of the gradient norms, found from noised counts: once by bisection, or step by step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dp.accounting import Receipt
from lightning_dp.core.processes import Processes
from lightning_dp.core.randomness import SecretRandom
from lightning_dp.core.release import release_sum
from lightning_dp.errors import PrivacyError, require_number

# From 2⁻¹⁶ to 2¹⁶, to within 4.4%.
_OCTAVES, _ROUNDS = 16, 8
_CLIP_NORM_RANGE = (1e-12, 1e12)


@dataclass(frozen=True)
class QuantileTracking:
    """Moves the clip norm towards a quantile of the gradient norms (Andrew et al., arXiv 1905.03871)."""

    quantile: float
    learning_rate: float
    budget_share: float

    def __post_init__(self) -> None:
        require_number("quantile", self.quantile, above=0, below=1)
        require_number("learning_rate", self.learning_rate, above=0)
        require_number("budget_share", self.budget_share, above=0, below=1)

    def next_clip_norm(self, clip_norm: Tensor, unclipped_fraction: Tensor) -> Tensor:
        change = torch.exp(self.learning_rate * (self.quantile - unclipped_fraction))
        return (clip_norm * change).clamp(*_CLIP_NORM_RANGE)


@dataclass(frozen=True)
class QuantileSearch:
    """One unit moves each centred count by ½. With 1/σ² split evenly over the counts, they are one release at σ."""

    quantile: float
    budget_share: float

    def __post_init__(self) -> None:
        require_number("quantile", self.quantile, above=0, below=1)
        require_number("budget_share", self.budget_share, above=0, below=1)

    def refuse_if_swamped(self, sigma: float, units: int, groups: int) -> None:
        shortfall = 3 * self._count_std(sigma, groups) / (self._tail * units)
        if shortfall > 1:
            needed = self.budget_share * shortfall**2
            more = f"Raise its `budget_share` to {math.ceil(100 * needed) / 100:g}" if needed < 0.5 else "Raise ε"
            raise PrivacyError(
                f"With {units:,} units, noise would swamp `InitialClipNorm`'s estimate of the {self.quantile:g} "
                f"quantile. {more}, choose a `quantile` nearer 0.5, or set `max_grad_norm` instead."
            )

    def sample_rate(self, sigma: float, units: int, groups: int) -> float:
        """Enough units that neither noise nor sampling matters. That saves time; no privacy is claimed from it."""
        return min(1.0, max(10 * self._count_std(sigma, groups) / self._tail, (2.5 / self._tail) ** 2, 2000) / units)

    def release(
        self, norms: Tensor, expected_size: float, receipt: Receipt, random: SecretRandom, processes: Processes
    ) -> Tensor:
        """For each group, from this process's `norms` of shape [group, example]."""
        norms, octaves = norms.cpu().double(), torch.zeros(len(norms), dtype=torch.float64)
        for halvings, part in enumerate(receipt.split(_ROUNDS), 1):
            centred = ((norms <= 2 ** octaves[:, None]).double() - 0.5).sum(1)
            below = 0.5 + release_sum(centred, math.sqrt(len(norms)) / 2, part, random, processes) / expected_size
            octaves += (self.quantile - below).sign() * _OCTAVES / 2**halvings
        # A layer can start with no gradient at all, as half of LoRA does.
        return (2**octaves).clamp(min=2 ** octaves.max() / 100)

    def _count_std(self, sigma: float, groups: int) -> float:
        return sigma / 2 * math.sqrt(_ROUNDS * groups)

    @property
    def _tail(self) -> float:
        return min(self.quantile, 1 - self.quantile)
