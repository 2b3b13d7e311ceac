"""Releases the centre and the main directions of a set of vectors, for whitening them.

Each part is a Gaussian release whose multiplier is σ/√(its share), and the shares add up to 1. Together they are one
Gaussian release with multiplier σ, although later parts depend on earlier ones (Dong et al., arXiv 1905.02383).
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_dp.accounting import Receipt
from lightning_dp.core.randomness import SecretRandom

_BLOCK_VALUES = 1 << 18
_ROUNDS = 10
_RADIUS_SHARE = 0.05
# The count moves the radius by at most a factor of e^(rate / 2) in a round, so by 55 in all.
_RADIUS_RATE = 0.8
_MOMENT_SHARE = 0.5
# The eigenvalues add up to at most 1. Noise that reaches above this would hide all but a rare one.
_MOST_USEFUL_NOISE = 0.25
_LEAST_VARIANCE = 1e-8


def release_whitening(rows: Tensor, bound: float, directions: int, receipt: Receipt, random: SecretRandom) -> Tensor:
    """The centre, then `directions` rows U such that I − UᵀU whitens."""
    (count, width), sigma = rows.shape, receipt.redeem()
    moment_sigma = sigma / math.sqrt(_MOMENT_SHARE)
    # The largest eigenvalue of the noise alone, by the semicircle law. It depends on public numbers only.
    noise_edge = moment_sigma / count * math.sqrt(2 * width)
    if not directions or noise_edge > _MOST_USEFUL_NOISE:
        centre, _ = release_centre(rows, bound, sigma, random)
        return torch.cat([centre[None], centre.new_zeros(directions, width)])
    centre, radius = release_centre(rows, bound, sigma / math.sqrt(1 - _MOMENT_SHARE), random)
    moment = release_second_moment(rows, centre, radius, moment_sigma, random)
    return torch.cat([centre[None], _flattening(moment, noise_edge, directions)])


def release_centre(rows: Tensor, bound: float, sigma: float, random: SecretRandom) -> tuple[Tensor, float]:
    """The centre of rows no longer than `bound`, and about their median distance from it.

    Noise grows with the radius that rows are cut to. So each round cuts them around the centre so far, at a radius
    that closes in on them, and its correction counts for as much as its noise allows.
    """
    count, width = rows.shape
    sum_sigma, count_sigma = (sigma * math.sqrt(_ROUNDS / share) for share in (1 - _RADIUS_SHARE, _RADIUS_SHARE))
    centre, radius, squared_error = torch.zeros(width, dtype=torch.float64), bound, bound**2
    for _ in range(_ROUNDS):
        offset, inside = torch.zeros_like(centre), centre.new_zeros(1)
        for offsets, is_inside in _offsets(rows, centre, radius):
            offset += offsets.sum(dim=0)
            inside += (is_inside - 0.5).sum()
        random.add_normal(offset, sum_sigma, then_scale=radius / count)
        random.add_normal(inside, count_sigma / 2, then_scale=1 / count)
        squared_noise = width * (sum_sigma * radius / count) ** 2
        gain = squared_error / (squared_error + squared_noise) if squared_noise else 1.0
        centre += gain * offset
        squared_error *= 1 - gain
        # The correction has brought the centre nearer to the rows. The count says how well the radius fitted before.
        nearer = gain * ((2 - gain) * float(offset @ offset) - 2 * squared_noise)
        radius *= math.sqrt(1 - min(max(nearer / radius**2, 0), 0.75))
        radius *= math.exp(-_RADIUS_RATE * float(inside.clamp(-0.5, 0.5)))
    return centre, radius


def release_second_moment(rows: Tensor, centre: Tensor, radius: float, sigma: float, random: SecretRandom) -> Tensor:
    """About the centre, in units of radius². A row adds xxᵀ, whose Frobenius norm is ‖x‖², so at most 1."""
    moment = centre.new_zeros(len(centre), len(centre))
    for offsets, _ in _offsets(rows, centre, radius):
        moment.addmm_(offsets.T, offsets)
    random.add_normal(moment.view(-1), sigma, then_scale=0.5 / len(rows))
    return moment + moment.T


def _offsets(rows: Tensor, centre: Tensor, radius: float) -> Iterator[tuple[Tensor, Tensor]]:
    """In blocks: (row − centre) / radius, cut to length 1 or zero if not finite, and 1 for each row left uncut."""
    for block in rows.detach().split(max(64, _BLOCK_VALUES // len(centre))):
        offsets = block.cpu().to(torch.float64, copy=True).sub_(centre)
        lengths = offsets.norm(dim=1)
        offsets[~lengths.isfinite()] = 0
        yield offsets.div_(lengths.nan_to_num(radius).clamp(min=radius)[:, None]), (lengths <= radius).double()


def _flattening(moment: Tensor, noise_edge: float, directions: int) -> Tensor:
    """Shrinks the leading directions to the variance of the next one, but never below what noise could have made."""
    eigenvalues, vectors = torch.linalg.eigh(moment)
    # Noise inflates an eigenvalue and tilts its vector. This is the variance that truly lies along the tilted one.
    variances = (eigenvalues.flip(0).clamp(min=noise_edge).square() - noise_edge**2).clamp(min=0).sqrt()
    level = max(float(variances[directions]), noise_edge, _LEAST_VARIANCE)
    kept = (level / variances[:directions].clamp(min=level)).sqrt()
    return (1 - kept).sqrt()[:, None] * vectors[:, -directions:].flip(1).T
