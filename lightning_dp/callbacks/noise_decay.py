from typing import Literal

from lightning_dp.accounting import Decay
from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.errors import suggests_arguments


class NoiseDecay(PrivacyCallback):
    """Lowers the noise as training goes on: σₜ = σ₀·γᵗ. The schedule is fixed, and accounted, before step 1.

    Args:
        gamma: The factor γ. Give this or `final_ratio`.
        final_ratio: The last σ divided by the first.
        interval: Whether t counts epochs or steps.
        warmup_epochs: How long σ stays at σ₀ before t starts to count.
    """

    @suggests_arguments
    def __init__(
        self,
        gamma: float | None = None,
        final_ratio: float | None = None,
        interval: Literal["epoch", "step"] = "epoch",
        warmup_epochs: int = 0,
    ) -> None:
        self.decay = Decay(gamma, final_ratio, interval, warmup_epochs)
