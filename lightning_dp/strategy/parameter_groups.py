"""Finds parameters by name: the groups of `LayerNoise`, and what each phase unfreezes."""

import difflib
from collections.abc import Iterable, Sequence

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_dp.accounting import Phase
from lightning_dp.errors import PrivacyError

REST = "rest"


def optimized(trainer: Trainer) -> list[Tensor]:
    return [parameter for group in trainer.optimizers[0].param_groups for parameter in group["params"]]


def group_names(trainer: Trainer, groups: str | Sequence[str]) -> dict[Tensor, str]:
    """Each parameter's group. One that is left out is in `REST`."""
    module = trainer.lightning_module
    if groups == "layers":
        return {parameter: name.rpartition(".")[0] or name for name, parameter in module.named_parameters()}
    if groups == "optimizer":
        numbered = enumerate(trainer.optimizers[0].param_groups)
        return {p: str(group.get("name", index)) for index, group in numbered for p in group["params"]}
    most_specific_last = sorted(groups, key=len)
    return {p: name for name in most_specific_last for p in parameters_under(module, name, may_be_empty=name == REST)}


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

    def __init__(self, trainer: Trainer, phases: Sequence[Phase]) -> None:
        self._phase = -1
        self._starts: dict[Tensor, int] = {}
        in_optimizer = set(optimized(trainer))
        for index, phase in reversed(list(enumerate(phases))):
            for name in phase.unfreeze:
                parameters = parameters_under(trainer.lightning_module, name)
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
