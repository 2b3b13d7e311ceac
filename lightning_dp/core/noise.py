"""The gradient's noise."""

from torch import Tensor

from lightning_dp.core.randomness import SecretRandom


class Noise:
    """Independent from step to step."""

    def __init__(self, random: SecretRandom) -> None:
        self.random = random

    def add(self, segments: list[Tensor], stds: Tensor, then_scale: float) -> float:
        """Noise each segment in place. Returns this step's real standard deviation, as a multiple of `stds`."""
        for segment, std in zip(segments, stds, strict=True):
            self.random.add_normal(segment, std, then_scale)
        return 1.0
