"""The callbacks. They set policy, which the strategy reads before step 1."""

from lightning_dp.callbacks.adaptive_clipping import AdaptiveClipping
from lightning_dp.callbacks.noise_decay import NoiseDecay
from lightning_dp.callbacks.per_sample_gradients import PerSampleGradients
from lightning_dp.callbacks.privacy_budget import PrivacyBudget

__all__ = ["AdaptiveClipping", "NoiseDecay", "PerSampleGradients", "PrivacyBudget"]
