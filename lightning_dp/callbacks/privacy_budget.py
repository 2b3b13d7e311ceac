from lightning_dp.accounting import Budget
from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.errors import suggests_arguments


class PrivacyBudget(PrivacyCallback):
    """The most that a run may spend.

    With no `noise_multiplier` on the strategy, σ is calibrated so that the whole run spends this budget. With one,
    training halts before the step that would overspend.

    Args:
        epsilon: The limit on ε.
        delta: The δ at which ε is stated. By default min(1e-5, N^-1.1), for N units.
        reserve: The share of ε that training leaves unspent.
    """

    @suggests_arguments
    def __init__(self, epsilon: float, delta: float | None = None, reserve: float = 0.0) -> None:
        self.budget = Budget(epsilon, delta, reserve)
