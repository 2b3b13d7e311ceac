from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.core import QuantileTracking
from lightning_dp.errors import require_number, suggests_arguments


class AdaptiveClipping(PrivacyCallback):
    """Moves the clip norm, from the strategy's `max_grad_norm`, towards a quantile of the gradient norms.

    The quantile is tracked through a noised count that is part of each step's release, so ε does not change.

    Args:
        quantile: The share of examples to leave unclipped.
        learning_rate: How far the logarithm of the clip norm moves in a step, for each unit of error in that share.
        budget_share: The share r of each release that goes to the count. Gradient noise grows by 1/√(1 − r).
    """

    @suggests_arguments
    def __init__(self, quantile: float = 0.9, learning_rate: float = 0.2, budget_share: float = 0.05) -> None:
        self.tracking = QuantileTracking(
            require_number("quantile", quantile, above=0, below=1),
            require_number("learning_rate", learning_rate, above=0),
            require_number("budget_share", budget_share, above=0, below=1),
        )
