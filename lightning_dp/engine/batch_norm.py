"""BatchNorm mixes examples and keeps their statistics. This module finds it and fixes it."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_dp._compat.torch_internals import BatchNormBase, NormBase
from lightning_dp.engine.single_example import BATCH_STATISTICS
from lightning_dp.errors import PrivacyError, require_choice

Model = TypeVar("Model", bound=nn.Module)

_MOST_GROUPS = 32
# Normalising a vector takes away two of its degrees of freedom, which a shorter one cannot spare.
_FEWEST_FEATURES = 8
# Under Lightning's logger, so that it shows beside a run's other messages.
_log = logging.getLogger("lightning.pytorch.lightning_dp")


def fix_model(model: Model, batch_norm: Literal["auto", "freeze", "group_norm"] = "auto") -> Model:
    """Make a model's BatchNorm and InstanceNorm layers safe, in place, and return the model.

    Afterwards no such layer mixes examples or stores their statistics. A private fit refuses one that does.

    Args:
        model: Any module. It needs only torch afterwards, also when it is pickled.
        batch_norm: `"freeze"` keeps each layer on its stored statistics: a later `.train()` does not undo it, its
            weights still train, and `state_dict` keys stay the same. `"group_norm"` swaps in GroupNorm. `"auto"`
            freezes the layers that have statistics, and has the others normalise each example by itself. If
            `load_state_dict` later brings statistics for such a layer, it is put back and frozen on them.

    Returns:
        The same model.

    Example:
        >>> model = fix_model(torchvision.models.resnet18(weights="DEFAULT"))
    """
    require_choice("batch_norm", batch_norm, ("auto", "freeze", "group_norm"))
    replacements: dict[nn.Module, nn.Module | None] = {}
    untrained: set[nn.Module] = set()
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(layer, NormBase):
            continue
        if batch_norm != "freeze" and isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():
            raise PrivacyError(
                f"`{path}` is a lazy layer and has no shape yet. Run the model once in eval mode, on made-up input, "
                "before you call `fix_model`."
            )
        if (replacement := replacements.setdefault(layer, _replacement(layer, batch_norm))) is None:
            if layer.running_mean is not None:
                _freeze(layer)
            continue
        if layer is model:
            raise PrivacyError("`fix_model` replaces layers inside a model. Use `nn.GroupNorm` for this one.")
        owner, _, name = path.rpartition(".")
        parent = model.get_submodule(owner)
        setattr(parent, name, replacement)
        if layer.running_mean is not None and (batch_norm == "auto" or not isinstance(layer, BatchNormBase)):
            parent.register_load_state_dict_pre_hook(_RestoreOnLoad(name, layer))
            untrained.add(layer)
    if untrained:
        _log.info(
            f"{len(untrained)} normalisation layer(s) had no statistics yet, and now normalise each example by itself. "
            "Pretrained weights that you load from here on must include `running_mean` and `running_var`."
        )
    return model


def batch_norms(model: nn.Module) -> dict[str, BatchNormBase]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BatchNormBase)}


@contextlib.contextmanager
def naming_batch_norm(model: nn.Module) -> Iterator[None]:
    """BatchNorm is refused where it runs, since a step may switch it to eval mode first. Add the layer's name."""
    try:
        yield
    except PrivacyError as error:
        if str(error) != BATCH_STATISTICS:
            raise
        for name, layer in batch_norms(model).items():
            if layer.running_mean is None or layer.training:
                raise PrivacyError(
                    f"`{name}` is BatchNorm in training mode, so its statistics would mix examples and record private "
                    "data. Call `lightning_dp.fix_model(model)`."
                ) from None
        raise


def _replacement(layer: NormBase, choice: str) -> nn.Module | None:
    """What takes the layer's place, or None if it stays."""
    is_batch_norm, channels = isinstance(layer, BatchNormBase), layer.num_features
    if is_batch_norm and (choice == "group_norm" or layer.running_mean is None):
        return _group_norm(layer, _groups(channels))
    if choice == "freeze" or layer.running_mean is None or not _are_initial(layer.running_mean, layer.running_var):
        return None
    if not is_batch_norm:
        return _without_statistics(layer)
    if isinstance(layer, nn.BatchNorm1d):  # Its input may have no axis but the features.
        return _group_norm(layer, 1) if channels >= _FEWEST_FEATURES else None
    return _group_norm(layer, _groups(channels))


def _are_initial(mean: Tensor, variance: Any) -> bool:
    """Going by the values, since many pretrained checkpoints have no count of batches."""
    return mean.is_meta or bool((mean == 0).all() and (variance == 1).all())


def _groups(channels: int) -> int:
    """At least four channels to a group: with no spatial axes, a group of one would normalise to zero."""
    return max(count for count in range(1, max(1, min(_MOST_GROUPS, channels // 4)) + 1) if channels % count == 0)


def _group_norm(layer: NormBase, groups: int) -> nn.Module:
    norm = nn.GroupNorm(groups, layer.num_features, layer.eps, layer.affine)
    if layer.affine:
        norm.weight, norm.bias = layer.weight, layer.bias
    # timm's BatchNormAct2d applies dropout and an activation as well.
    followers = list(layer.children())
    return nn.Sequential(norm, *followers) if followers else norm


def _without_statistics(layer: NormBase) -> nn.Module:
    """InstanceNorm that uses each example's own statistics in eval mode too. It shares the layer's weights."""
    plain = copy.deepcopy(layer, {id(parameter): parameter for parameter in layer.parameters()})
    plain.track_running_stats = False
    plain.running_mean = plain.running_var = plain.num_batches_tracked = None
    return plain


def _freeze(layer: nn.Module) -> None:
    """Hand the layer's `train` to a stand-in. It is made of torch's own classes, so a pickle needs nothing of ours."""
    stand_in = nn.ModuleList(layer.children())  # Children such as dropout still follow the mode.
    stand_in.forward = layer.forward  # `layer.train()` returns the stand-in, so that must run like the layer.
    layer.training = False
    layer.train = stand_in.train  # type: ignore[method-assign]


class _RestoreOnLoad:
    """A hook on a replaced layer's parent. Weights that come with statistics only work with those statistics."""

    def __init__(self, name: str, layer: NormBase) -> None:
        self._name, self._layer = name, layer

    def __call__(self, parent: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        layer, current = self._layer, getattr(parent, self._name)
        mean, variance = (state.get(f"{prefix}{self._name}.running_{moment}") for moment in ("mean", "var"))
        if mean is None or variance is None or getattr(current, "running_mean", None) is not None:
            return
        if _are_initial(mean, variance):
            warnings.warn(
                "The loaded weights hold normalisation layers with no statistics yet, which are now frozen as they "
                "are. To train them from scratch, call `lightning_dp.fix_model(model)` again.",
                stacklevel=1,
            )
        # The model may have been moved or cast since the layer was taken out.
        like = next(current.parameters(), next(parent.parameters(), mean))
        like = mean if like.is_meta else like
        layer.running_mean, layer.running_var = (like.new_zeros(layer.num_features) for _ in range(2))
        layer.num_batches_tracked = like.new_zeros((), dtype=torch.long)
        for name, parameter in current.named_parameters():
            if (own_name := name.removeprefix("0.")) in ("weight", "bias"):
                setattr(layer, own_name, parameter)
        _freeze(layer)
        setattr(parent, self._name, layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_RestoreOnLoad":
        return _RestoreOnLoad(self._name, copy.deepcopy(self._layer, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load without this library, so there the hook is a built-in that does nothing."""
        return getattr, ("", "format")
