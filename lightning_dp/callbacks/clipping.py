"""Callbacks that choose how each example's gradient is clipped."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.core import Draft, QuantileSearch, QuantileTracking
from lightning_dp.core.clipping_rules import SmoothRule
from lightning_dp.core.parameter_groups import Allocation, Grouping
from lightning_dp.errors import refuse_if, require_number, suggests_arguments


class ClippingRule(PrivacyCallback):
    """Scales each example's gradient by a factor of your choosing, in place of min(1, C/‖g‖). ε does not change.

    No rule can break the bound. A factor's size is capped at C/‖g‖, and NaN counts as zero. The function never sees
    data: its torch operations are recorded on made-up norms before step 1, and then replayed on each norm alone.

    Args:
        function: `function(norms, clip_norm)` takes two tensors, and returns a factor for each norm. It must use torch
            operations only, such as `torch.where` in place of `if`.

    Example:
        ```python
        drop_outliers = ClippingRule(lambda norms, clip_norm: torch.where(norms > 5 * clip_norm, 0.0, 1.0))
        ```
    """

    @suggests_arguments
    def __init__(self, function: Callable[..., Any]) -> None:
        refuse_if(not callable(function), f"`function` must take the norms and the clip norm, but is {function!r}.")
        self.function = function

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(clipping_rule=self.function)


class AutomaticClipping(ClippingRule):
    """Scales every example's gradient by C/(‖g‖ + γ), so that there is no clip norm to tune.

    The strategy's `max_grad_norm` is C, which now only scales the update, as the learning rate does.

    Args:
        stability: γ. Gradients much shorter than this are not stretched to full length.

    Example:
        ```python
        L.Trainer(max_epochs=20, strategy=DPStrategy(), callbacks=[PrivacyBudget(3.0), AutomaticClipping()])
        ```
    """

    @suggests_arguments
    def __init__(self, stability: float = 0.01) -> None:
        self.stability = require_number("stability", stability, at_least=1e-12)
        super().__init__(SmoothRule(self.stability))


class AdaptiveClipping(PrivacyCallback):
    """Moves the clip norm, from the strategy's `max_grad_norm`, towards a quantile of the gradient norms.

    The quantile is tracked through a noised count that is part of each step's release, so ε does not change.

    Args:
        quantile: The share of examples to leave unclipped.
        learning_rate: How far the logarithm of the clip norm moves in a step, for each unit of error in that share.
        budget_share: The share r of each release that goes to the count. Gradient noise grows by 1/√(1 − r).

    Example:
        ```python
        L.Trainer(max_epochs=20, strategy=DPStrategy(), callbacks=[PrivacyBudget(3.0), AdaptiveClipping(0.5)])
        ```
    """

    @suggests_arguments
    def __init__(self, quantile: float = 0.9, learning_rate: float = 0.2, budget_share: float = 0.05) -> None:
        self.quantile, self.learning_rate, self.budget_share = quantile, learning_rate, budget_share
        self.configure_privacy(Draft())  # This checks the arguments.

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(adaptive_clipping=QuantileTracking(self.quantile, self.learning_rate, self.budget_share))


class InitialClipNorm(PrivacyCallback):
    """Replaces `max_grad_norm` by a private estimate of a quantile of the gradient norms at the first step.

    It is charged to the run's ε before σ is calibrated. A resume keeps the estimate, and spends nothing.

    Args:
        quantile: 0.5 for the median, or 0.9 to leave nine examples in ten unclipped.
        budget_share: The share of the budget, as for `private_mean`.

    Example:
        ```python
        L.Trainer(max_epochs=20, strategy=DPStrategy(), callbacks=[PrivacyBudget(3.0), InitialClipNorm()])
        ```
    """

    @suggests_arguments
    def __init__(self, quantile: float = 0.5, budget_share: float = 0.03) -> None:
        self.quantile, self.budget_share = quantile, budget_share
        self.configure_privacy(Draft())  # This checks the arguments.

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(initial_clip_norm=QuantileSearch(self.quantile, self.budget_share))


class LayerNoise(PrivacyCallback):
    """Gives each group of parameters a clip norm and a share of the noise. ε does not change.

    A group with clip norm C and share w gets noise of σC/√w. Together they are one Gaussian release at σ.
    `AdaptiveClipping` and `InitialClipNorm` then work on each group.

    Args:
        groups: "layers" for each module that has parameters, "optimizer" for its parameter groups, or names of
            submodules and parameters, with "rest" for all others. By default the keys given below, or else "layers".
        clip_norms: Each group's, by name. Or the squared `max_grad_norm` is split, evenly or by "size".
        shares: Each group's, by name, in any unit. Or all the same, or by "size": the number of weights.

    Example:
        ```python
        quieter_head = LayerNoise(shares={"head": 3, "rest": 1})
        ```
    """

    @suggests_arguments
    def __init__(
        self,
        groups: Literal["layers", "optimizer"] | list[str] | None = None,
        clip_norms: Allocation = "uniform",
        shares: Allocation = "uniform",
    ) -> None:
        named = [name for given in (clip_norms, shares) if isinstance(given, dict) for name in given]
        self.groups: str | Sequence[str] = (list(dict.fromkeys(named)) or "layers") if groups is None else groups
        self.clip_norms, self.shares = clip_norms, shares
        self.configure_privacy(Draft())  # This checks the arguments.

    def configure_privacy(self, draft: Draft) -> None:
        draft.set(grouping=Grouping(self.groups, self.clip_norms, self.shares))
