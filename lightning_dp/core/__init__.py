"""Randomness, sampling and the noisy release. No Lightning."""

from lightning_dp.core.noise import BandedNoise, Noise
from lightning_dp.core.noise_check import check_kernels
from lightning_dp.core.quantile import QuantileSearch
from lightning_dp.core.randomness import SecretRandom
from lightning_dp.core.release import QuantileTracking, release_mean, release_step, release_sum
from lightning_dp.core.sampling import Sampler, poisson_sample

__all__ = [
    "BandedNoise",
    "Noise",
    "QuantileSearch",
    "QuantileTracking",
    "Sampler",
    "SecretRandom",
    "check_kernels",
    "poisson_sample",
    "release_mean",
    "release_step",
    "release_sum",
]
