"""Finds parameters by name: the groups of `LayerNoise`, and what each phase unfreezes."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.accounting import Phase
from lightning_dp.errors import PrivacyError, require_choice, require_number

Allocation = Literal["uniform", "size"] | dict[str, float]

#: The name of the only group if there is no `Grouping`, and that of the parameters which a grouping leaves out.
WHOLE_MODEL, REST = "", "rest"


@dataclass(frozen=True)
class Grouping:
    """Groups of parameters, with their clip norms and shares of the noise. The fields are those of `LayerNoise`."""

    groups: str | Sequence[str] = "layers"
    clip_norms: Allocation = "uniform"
    shares: Allocation = "uniform"

    def __post_init__(self) -> None:
        for name, allocation in (("clip_norms", self.clip_norms), ("shares", self.shares)):
            if isinstance(allocation, dict):
                for group, value in allocation.items():
                    require_number(f"{name}[{group!r}]", value, at_least=1e-12, at_most=1e18)
            else:
                require_choice(name, allocation, ("uniform", "size"))
        is_list = isinstance(self.groups, list | tuple) and all(isinstance(name, str) for name in self.groups)
        if not is_list and self.groups not in ("layers", "optimizer"):
            raise PrivacyError(f"`groups` must be 'layers', 'optimizer' or a list of names, but is {self.groups!r}.")

    def names(self, model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
        """Each parameter's group. One that is left out is in `REST`."""
        if self.groups == "layers":
            return {parameter: name.rpartition(".")[0] or name for name, parameter in model.named_parameters()}
        if self.groups == "optimizer":
            numbered = enumerate(optimizer.param_groups)
            return {p: str(group.get("name", index)) for index, group in numbered for p in group["params"]}
        specific_last = sorted(self.groups, key=len)
        return {p: name for name in specific_last for p in parameters_under(model, name, may_be_empty=name == REST)}

    def allocate(self, sizes: Counter[str], max_grad_norm: float) -> tuple[dict[str, float], dict[str, float]]:
        """The first clip norm and the share of each group, given how many weights each has."""
        norms = _allocated("clip_norms", self.clip_norms, sizes)
        if isinstance(self.clip_norms, str):
            norms = {name: max_grad_norm * share**0.5 for name, share in norms.items()}
        return norms, _allocated("shares", self.shares, sizes)


def _allocated(argument: str, allocation: Allocation, sizes: Counter[str]) -> dict[str, float]:
    if isinstance(allocation, str):
        return {name: size / sizes.total() if allocation == "size" else 1 / len(sizes) for name, size in sizes.items()}
    for name in sizes.keys() - allocation.keys():
        which = "the parameters that no other name covers" if name == REST else "one of its groups"
        raise PrivacyError(f"`LayerNoise` has no `{argument}` entry for {name!r}, which is {which}. Add one.")
    return allocation


def optimized(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_under(module: nn.Module, name: str, may_be_empty: bool = False) -> list[Tensor]:
    named = dict(module.named_parameters(remove_duplicate=False))
    found: list[Tensor] = [parameter for own, parameter in named.items() if f"{own}.".startswith(f"{name}.")]
    if not found and not may_be_empty:
        owners = {own.rpartition(".")[0] or own for own in named}
        known = difflib.get_close_matches(name, owners, n=3, cutoff=0)
        raise PrivacyError(f"The model has no parameters under `{name}`. The nearest names are {_listed(known)}.")
    return found


class Unfreezing:
    """Keeps what a phase names frozen until that phase starts."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, phases: Sequence[Phase]) -> None:
        self._phase = -1
        self._starts: dict[Tensor, int] = {}
        in_optimizer = set(optimized(optimizer))
        for index, phase in reversed(list(enumerate(phases))):
            for name in phase.unfreeze:
                parameters = parameters_under(model, name)
                if not in_optimizer.issuperset(parameters):
                    raise PrivacyError(
                        f"Phase {index + 1} unfreezes `{name}`, but the optimizer does not hold all its parameters. "
                        "Give them to the optimizer from the start; it skips them while they are frozen."
                    )
                self._starts |= dict.fromkeys(parameters, index)

    def enter(self, phase: int) -> None:
        if phase != self._phase:
            self._phase = phase
            for parameter, start in self._starts.items():
                parameter.requires_grad_(phase >= start)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
