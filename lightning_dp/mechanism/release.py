"""The noisy releases. Whatever leaves a run about its training data comes out of this file."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lightning_dp.accounting import Ledger
from lightning_dp.accounting.journal import Journal
from lightning_dp.gradients import ClippedSum
from lightning_dp.mechanism.randomness import SecretRandom

_CLIP_NORM_RANGE = (1e-12, 1e12)


@dataclass(frozen=True)
class QuantileTracking:
    """Moves the clip norm towards a quantile of the gradient norms (Andrew et al., arXiv 1905.03871)."""

    quantile: float
    learning_rate: float
    budget_share: float

    def next_clip_norm(self, clip_norm: Tensor, unclipped_fraction: Tensor) -> Tensor:
        return (clip_norm * torch.exp(self.learning_rate * (self.quantile - unclipped_fraction))).clamp(
            *_CLIP_NORM_RANGE
        )


class Processes(Protocol):
    @property
    def world_size(self) -> int: ...

    def add_up(self, values: Tensor) -> None:
        """Replace each process's values by their sum over all processes."""


def release_step(
    total: ClippedSum, ledger: Ledger, journal: Journal, count_share: float, random: SecretRandom, processes: Processes
) -> Tensor | None:
    """Book one step, and turn `total` into (Σ clipped + noise) / B in place. Refuses if the budget is spent.

    With a `count_share` r > 0, also returns the noised fraction of examples that were not clipped. One example moves
    the gradients by at most C and the centred count by ½. Scaled by 2C·√(r/(1 − r)), the count brings the joint
    sensitivity to C/√(1 − r), so noise of σ times that is one Gaussian release with multiplier σ.
    """
    sigma = ledger.book_step()
    journal.write()
    assert ledger.plan is not None
    joint_sensitivity = total.sensitivity / math.sqrt(1 - count_share)
    count_scale = joint_sensitivity * (2 * math.sqrt(count_share))
    total.centred_count *= count_scale
    # Variances add up over processes. Divide by the expected size: the realised size is private.
    own_noise = sigma * joint_sensitivity / math.sqrt(processes.world_size)
    random.add_normal(total.flat, own_noise, then_scale=1 / ledger.plan.batch_size)
    processes.add_up(total.flat)
    return 0.5 + total.centred_count / count_scale if count_share else None


def release_mean(values: Tensor, bound: float, sigma: float, random: SecretRandom) -> Tensor:
    """The mean of rows, each cut to length `bound`, with noise. The caller has booked σ; the row count is public."""
    total = torch.zeros(values[0].numel(), dtype=torch.float64)
    for block in values.detach().reshape(len(values), -1).split(4096):
        rows = block.cpu().double()
        norms = rows.norm(dim=1, keepdim=True)
        total += (rows * (bound / norms).clamp(max=1)).where(norms.isfinite(), 0).sum(0)
    random.add_normal(total, sigma * bound, then_scale=1 / len(values))
    return total.view(values.shape[1:])
