"""Randomness, sampling and the noisy release. No Lightning."""

from lightning_dp.mechanism.noise import BandedNoise, Noise
from lightning_dp.mechanism.noise_check import check_kernels
from lightning_dp.mechanism.quantile import QuantileSearch
from lightning_dp.mechanism.randomness import SecretRandom
from lightning_dp.mechanism.release import QuantileTracking, release_mean, release_step, release_sum
from lightning_dp.mechanism.sampling import Sampler, poisson_sample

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
