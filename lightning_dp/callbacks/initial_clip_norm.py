from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.core import QuantileSearch
from lightning_dp.errors import require_number, suggests_arguments


class InitialClipNorm(PrivacyCallback):
    """Replaces `max_grad_norm` by a private estimate of a quantile of the gradient norms at the first step.

    It is charged to the run's ε before σ is calibrated. A resume keeps the estimate, and spends nothing.

    Args:
        quantile: 0.5 for the median, or 0.9 to leave nine examples in ten unclipped.
        budget_share: The share of the budget, as for `private_mean`.
    """

    @suggests_arguments
    def __init__(self, quantile: float = 0.5, budget_share: float = 0.03) -> None:
        self.search = QuantileSearch(
            require_number("quantile", quantile, above=0, below=1),
            require_number("budget_share", budget_share, above=0, below=1),
        )
