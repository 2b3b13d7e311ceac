from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.errors import require_integer, suggests_arguments


class AugmentationMultiplicity(PrivacyCallback):
    """Averages the gradients of several views of each example, and clips the mean. ε does not change.

    Each sampled row is fetched and run `views` times, so the dataset's random augmentation gives the views. So does
    that of a batch-transfer hook or `training_step`, if it draws from torch. `training_step` still sees ordinary rows.

    Args:
        views: How many. A step takes about that many times as long.
    """

    @suggests_arguments
    def __init__(self, views: int = 4) -> None:
        self.views = require_integer("views", views, at_least=1)
