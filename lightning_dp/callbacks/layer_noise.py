from collections.abc import Sequence
from typing import Literal

from lightning_dp.callbacks.base import PrivacyCallback
from lightning_dp.errors import PrivacyError, require_choice, require_number, suggests_arguments

Allocation = Literal["uniform", "size"] | dict[str, float]


class LayerNoise(PrivacyCallback):
    """Gives each group of parameters a clip norm and a share of the noise. ε does not change.

    A group with clip norm C and share w gets noise of σC/√w. Together they are one Gaussian release at σ.
    `AdaptiveClipping` and `InitialClipNorm` then work on each group.

    Args:
        groups: "layers" for each module that has parameters, "optimizer" for its parameter groups, or names of
            submodules and parameters, with "rest" for all others. By default the keys given below, or else "layers".
        clip_norms: Each group's, by name. Or the squared `max_grad_norm` is split, evenly or by "size".
        shares: Each group's, by name, in any unit. Or all the same, or by "size": the number of weights.
    """

    @suggests_arguments
    def __init__(
        self,
        groups: Literal["layers", "optimizer"] | list[str] | None = None,
        clip_norms: Allocation = "uniform",
        shares: Allocation = "uniform",
    ) -> None:
        self.clip_norms, self.shares = _checked("clip_norms", clip_norms), _checked("shares", shares)
        named = [name for given in (clip_norms, shares) if isinstance(given, dict) for name in given]
        self.groups: str | Sequence[str] = list(dict.fromkeys(named)) or "layers" if groups is None else groups
        is_list = isinstance(self.groups, list | tuple) and all(isinstance(name, str) for name in self.groups)
        if not is_list and self.groups not in ("layers", "optimizer"):
            raise PrivacyError(f"`groups` must be 'layers', 'optimizer' or a list of names, but is {groups!r}.")


def _checked(name: str, allocation: Allocation) -> Allocation:
    if not isinstance(allocation, dict):
        require_choice(name, allocation, ("uniform", "size"))
        return allocation
    limits = {"at_least": 1e-12, "at_most": 1e18}
    return {group: require_number(f"{name}[{group!r}]", value, **limits) for group, value in allocation.items()}
