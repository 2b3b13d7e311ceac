"""The noisy releases. Whatever leaves a run about its training data comes out of this file."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_dp.accounting import Ledger
from lightning_dp.accounting.journal import Journal
from lightning_dp.core.noise import Noise
from lightning_dp.core.randomness import SecretRandom
from lightning_dp.engine import ClippedSum

_CLIP_NORM_RANGE = (1e-12, 1e12)
# A mean takes this many numbers at a time, which stays in cache.
_BLOCK = 1 << 17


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

    @property
    def root_device(self) -> torch.device: ...

    def add_up(self, values: Tensor) -> None:
        """Replace each process's values by their sum over all processes."""


class Released(NamedTuple):
    #: For each group, the standard deviation of the noise in its gradient.
    noise_stds: Tensor
    #: For each group, the noised fraction of examples that were not clipped, if that was paid for.
    unclipped: Tensor | None


def release_step(
    total: ClippedSum,
    ledger: Ledger,
    journal: Journal,
    shares: Tensor,
    count_share: float,
    noise: Noise,
    processes: Processes,
) -> Released:
    """Book one step, and turn `total` into (Σ clipped + noise) / B in place. Refuses if the budget is spent.

    It is one Gaussian release with multiplier σ, whose 1/σ² is shared out. A part that one example moves by at most
    S, with a share w, gets noise of σS/√w. Measured in its own noise it then moves by √w/σ, and all together by 1/σ.
    The groups' counts (S = ½) split `count_share` evenly, and their gradients split the rest by `shares`.
    """
    sigma = ledger.book_step()
    journal.write()
    assert ledger.plan is not None
    # Variances add up over processes. Divide by the expected size: the realised size is private.
    own_part, scale = processes.world_size**-0.5, 1 / ledger.plan.batch_size
    stds = total.sensitivity * (shares.sum() / shares).sqrt() * (sigma / math.sqrt(1 - count_share))
    spread = noise.add(total.segments, stds * own_part, scale)
    if count_share:
        count_std = sigma / 2 * math.sqrt(len(shares) / count_share)
        noise.random.add_normal(total.centred_counts, stds.new_full((), count_std * own_part), scale)
    else:
        total.centred_counts.zero_()
    processes.add_up(total.flat)
    return Released(stds * (spread * scale), 0.5 + total.centred_counts if count_share else None)


def release_sum(own_sum: Tensor, std: float, random: SecretRandom, processes: Processes) -> Tensor:
    """The sum over processes, with noise, in float64. The caller has booked `std` over the sum's sensitivity."""
    noised = own_sum.detach().to("cpu", torch.float64, copy=True).contiguous()
    random.add_normal(noised.view(-1), std / math.sqrt(processes.world_size))
    if processes.world_size > 1:
        noised = noised.to(processes.root_device)
        processes.add_up(noised)
    return noised.cpu()


def release_mean(values: Tensor, bound: float, sigma: float, random: SecretRandom) -> Tensor:
    """The mean of rows, each cut to length `bound`, with noise. The caller has booked σ; the row count is public."""
    total = torch.zeros(values[0].numel(), dtype=torch.float64)
    for block in values.detach().reshape(len(values), -1).split(max(1, _BLOCK // len(total))):
        rows = block.cpu().double()
        norms = rows.norm(dim=1, keepdim=True)
        total += (rows * (bound / norms).clamp(max=1)).where(norms.isfinite(), 0).sum(0)
    random.add_normal(total, sigma * bound, then_scale=1 / len(values))
    return total.view(values.shape[1:])
