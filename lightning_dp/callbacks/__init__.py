"""The callbacks. They set policy, which the strategy reads before step 1."""

from lightning_dp.callbacks.adaptive_clipping import AdaptiveClipping
from lightning_dp.callbacks.augmentation_multiplicity import AugmentationMultiplicity
from lightning_dp.callbacks.automatic_clipping import AutomaticClipping
from lightning_dp.callbacks.initial_clip_norm import InitialClipNorm
from lightning_dp.callbacks.layer_noise import LayerNoise
from lightning_dp.callbacks.noise_decay import NoiseDecay
from lightning_dp.callbacks.per_sample_gradients import PerSampleGradients
from lightning_dp.callbacks.privacy_budget import PrivacyBudget

__all__ = [
    "AdaptiveClipping",
    "AugmentationMultiplicity",
    "AutomaticClipping",
    "InitialClipNorm",
    "LayerNoise",
    "NoiseDecay",
    "PerSampleGradients",
    "PrivacyBudget",
]
