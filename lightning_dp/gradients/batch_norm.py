"""BatchNorm mixes examples and keeps their statistics. This module finds it and fixes it."""

import contextlib
from collections.abc import Iterator
from typing import Literal, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from lightning_dp.errors import PrivacyError, require_choice
from lightning_dp.gradients.alone import BATCH_STATISTICS

Model = TypeVar("Model", bound=nn.Module)

_MOST_GROUPS = 32


def fix_model(model: Model, batch_norm: Literal["freeze", "group_norm"] = "freeze") -> Model:
    """Make a model's BatchNorm layers safe, in place, and return the model.

    `"freeze"` keeps them on their pretrained statistics for good: a later `.train()` does not undo it, their weights
    still train, and `state_dict` keys stay the same. `"group_norm"` swaps in GroupNorm, for training from scratch.
    """
    require_choice("batch_norm", batch_norm, ("freeze", "group_norm"))
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, _BatchNorm) and (batch_norm == "group_norm" or module.running_mean is None):
            if module is model:
                raise PrivacyError("`fix_model` replaces layers inside a model. Use `nn.GroupNorm` for this one.")
            model.set_submodule(name, replacements.setdefault(module, _group_norm(module)))
        elif isinstance(module, _NormBase) and module.running_mean is not None:
            module.register_forward_pre_hook(_use_stored_statistics)
    return model


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


@contextlib.contextmanager
def naming_batch_norm(model: nn.Module) -> Iterator[None]:
    """BatchNorm is refused where it runs, since a step may switch it to eval mode first. Add the layer's name."""
    try:
        yield
    except PrivacyError as error:
        for name, layer in batch_norms(model).items() if str(error) == BATCH_STATISTICS else ():
            if layer.running_mean is None or (layer.training and not _is_fixed(layer)):
                raise PrivacyError(
                    f"`{name}` is BatchNorm in training mode, so its statistics would mix examples and record private "
                    "data. Call `lightning_dp.fix_model(model)`."
                ) from None
        raise


def _use_stored_statistics(module: nn.Module, _: tuple) -> None:
    module.training = False


def _is_fixed(module: nn.Module) -> bool:
    return _use_stored_statistics in module._forward_pre_hooks.values()


def _group_norm(layer: _BatchNorm) -> nn.Module:
    # At least four channels to a group: with no spatial axes, a group of one would normalise to zero.
    channels = layer.num_features
    groups = max(count for count in range(1, max(1, min(_MOST_GROUPS, channels // 4)) + 1) if channels % count == 0)
    norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
    if layer.affine:
        norm.weight, norm.bias = layer.weight, layer.bias
    # timm's BatchNormAct2d applies dropout and an activation as well.
    followers = list(layer.children())
    return nn.Sequential(norm, *followers) if followers else norm
