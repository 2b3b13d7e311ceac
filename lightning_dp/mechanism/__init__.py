"""Randomness, sampling and the noisy release. No Lightning."""

from lightning_dp.mechanism.randomness import SecretRandom
from lightning_dp.mechanism.release import QuantileTracking, release_mean, release_step
from lightning_dp.mechanism.sampling import poisson_sample

__all__ = ["QuantileTracking", "SecretRandom", "poisson_sample", "release_mean", "release_step"]
