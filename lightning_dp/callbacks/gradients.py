"""Callbacks that choose how each example's gradient is taken."""

from typing import Literal

from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.core import Draft
from lightning_dp.errors import require_choice, require_integer, suggests_arguments


class PerSampleGradients(PrivacyCallback):
    """Chooses how each example's gradient is taken. The strategy adds one if the Trainer has none.

    Its hooks are in place only while a step runs, so nothing is left on the model afterwards.

    Args:
        mode: `"auto"` takes all gradients in one pass wherever that is exact. `"one_by_one"` runs ordinary autograd
            on each example in turn: the same result, slowly, which suits a debugger.
        padding: Whether examples of different sizes may be padded to a few, where that leaves their gradients alone.

    Example:
        ```python
        L.Trainer(strategy=DPStrategy(), callbacks=[PrivacyBudget(3.0), PerSampleGradients("one_by_one")])
        ```
    """

    @suggests_arguments
    def __init__(self, mode: Literal["auto", "one_by_one"] = "auto", padding: bool = True) -> None:
        require_choice("mode", mode, ("auto", "one_by_one"))
        require_choice("padding", padding, (False, True))
        self.mode, self.padding = mode, padding

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(gradient_mode=self.mode, pads=self.padding)


class AugmentationMultiplicity(PrivacyCallback):
    """Averages the gradients of several views of each example, and clips the mean. ε does not change.

    Each sampled row is fetched and run `views` times, so the dataset's random augmentation gives the views. So does
    that of a batch-transfer hook or `training_step`, if it draws from torch. `training_step` still sees ordinary rows.

    Args:
        views: How many. A step takes about that many times as long.

    Example:
        ```python
        L.Trainer(max_epochs=20, strategy=DPStrategy(), callbacks=[PrivacyBudget(3.0), AugmentationMultiplicity(8)])
        ```
    """

    @suggests_arguments
    def __init__(self, views: int = 4) -> None:
        self.views = require_integer("views", views, at_least=1)

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(views=self.views)
