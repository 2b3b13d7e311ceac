from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.errors import require_number, suggests_arguments


class AutomaticClipping(PrivacyCallback):
    """Scales every example's gradient by C/(‖g‖ + γ), so that there is no clip norm to tune.

    The strategy's `max_grad_norm` is C, which now only scales the update, as the learning rate does.

    Args:
        stability: γ. Gradients much shorter than this are not stretched to full length.
    """

    @suggests_arguments
    def __init__(self, stability: float = 0.01) -> None:
        self.stability = require_number("stability", stability, at_least=1e-12)
