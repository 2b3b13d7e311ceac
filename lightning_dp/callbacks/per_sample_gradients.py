from typing import Literal

from torch import nn

from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.engine.engine import Engine, Step
from lightning_dp.errors import require_choice, suggests_arguments


class PerSampleGradients(PrivacyCallback):
    """Chooses how each example's gradient is taken. The strategy adds one if the Trainer has none.

    Its hooks are in place only while a step runs, so nothing is left on the model afterwards.

    Args:
        mode: `"auto"` takes all gradients in one pass wherever that is exact. `"one_by_one"` runs ordinary autograd
            on each example in turn: the same result, slowly, which suits a debugger.
    """

    @suggests_arguments
    def __init__(self, mode: Literal["auto", "one_by_one"] = "auto") -> None:
        require_choice("mode", mode, ("auto", "one_by_one"))
        self.mode = mode

    def engine(self, model: nn.Module, step: Step) -> Engine:
        return Engine(model, step, one_by_one=self.mode == "one_by_one")
