"""Runs the model on public input at steps that the plan fixes, and fits each layer's whitening to what it is given."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_dp._compat.torch_internals import is_mapped, mapping_depth, unmapped, unwrap, without_torch_functions
from lightning_dp.accounting.plan import Plan
from lightning_dp.core.policy import Preconditioner
from lightning_dp.engine import Engine, Examples
from lightning_dp.engine.norm_survey import NormSurvey
from lightning_dp.engine.rules.convolution import Patches
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.whitening import LayerWhitening
from lightning_dp.errors import refuse_if
from lightning_dp.guards.no_trace.guard import StateGuard
from lightning_dp.guards.no_trace.holders import are_identical
from lightning_dp.guards.user_step import UserStep

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OPERATIONS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
# A refresh takes this many examples, and keeps this many of each layer's input vectors.
_EXAMPLES, _VECTORS = 512, 2048
# There are at most this many in a run, and each waits until training has seen that many times its examples.
_REFRESHES, _LEAST_WORK = 30, 60


class Factors:
    """Keeps an engine's `whitening` up to date. `draw` gives that many public examples."""

    def __init__(
        self,
        choice: Preconditioner,
        model: nn.Module,
        engine: Engine,
        step: UserStep,
        guard: StateGuard,
        draw: Callable[[int], list[Examples]],
    ) -> None:
        self._choice, self._model, self._step, self._guard, self._draw = choice, model, step, guard, draw
        # Not a twin, whose route a record may have chosen.
        self._whitening, self._forward = engine.whitening, Engine(model, self._without_loss)
        self._layers: dict[Tensor, LayerWhitening] = {}
        self._parameters: list[Tensor] = []
        self._fitted_at: int | None = None

    def is_due(self, parameters: list[Tensor], step: int, plan: Plan) -> bool:
        return step != self._fitted_at and (step % _gap(plan) == 0 or not are_identical(parameters, self._parameters))

    def refresh(self, parameters: list[Tensor], step: int, most_rows: int) -> None:
        if not are_identical(parameters, self._parameters):
            self._parameters, self._layers = parameters, _whitenable(self._model, self._choice.rank)
            self._whitening[:] = self._layers.values()
            refuse_if(not self._layers, "`Preconditioning` finds no `nn.Linear` or convolution to train. Remove it.")
        self._fitted_at = step
        counts = [len(part) for part in torch.arange(_EXAMPLES).split(most_rows)]
        seen = self._seen = _LayerInputs(self._layers, self._choice.public is None)
        with seeded(step, self._step.device):
            with self._guard.step():
                groups = (group for count in counts for group in self._guard.fetch(partial(self._draw, count)))
                self._forward.accumulate(map(self._step.ready, groups), NormSurvey(parameters, []), self._guard)
            with torch.no_grad():
                while seen.vectors:
                    weight, parts = seen.vectors.popitem()
                    self._layers[weight].fit(torch.cat(parts), self._choice.damping)

    def _without_loss(self, batch: Any, is_mapped: bool) -> None:
        """With no loss there is no backward pass."""
        with torch.no_grad(), self._seen:
            self._step(batch, is_mapped)


def _gap(plan: Plan) -> int:
    return max((plan.last_step or 0) // _REFRESHES, math.ceil(_LEAST_WORK * _EXAMPLES / plan.batch_size))


def _whitenable(model: nn.Module, rank: int) -> dict[Tensor, LayerWhitening]:
    """A weight that is tied to another layer's, or computed from parameters, has no one kind of input."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))

    def own(module: nn.Module, name: str) -> Tensor | None:
        value = dict(module.named_parameters(recurse=False)).get(name)
        is_plain = value is not None and value.requires_grad and value.is_floating_point() and owners[value] == 1
        return value if is_plain else None

    layers = (module for module in model.modules() if isinstance(module, _LAYERS) and getattr(module, "groups", 1) == 1)
    weights = ((module, own(module, "weight")) for module in layers)
    return {weight: LayerWhitening(weight, own(m, "bias"), rank) for m, weight in weights if weight is not None}


class _LayerInputs(TorchFunctionMode):
    """Keeps a few of each example's input vectors for each weight, and can make its tokens random."""

    def __init__(self, weights: Container[Tensor], draws_tokens: bool) -> None:
        super().__init__()
        self._weights, self._draws_tokens = weights, draws_tokens
        self.vectors: dict[Tensor, list[Tensor]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        # Only here is it known which whole numbers are tokens, and of what range. Positions are not mapped.
        if func is F.embedding and self._draws_tokens and (is_mapped(args[0]) or not mapping_depth()):
            args = torch.randint(len(args[1]), args[0].shape, device=args[0].device), *args[1:]
        output = func(*args, **kwargs)
        if func in _OPERATIONS and len(args) > 1 and args[1] in self._weights and type(args[0]) is Tensor:
            with without_torch_functions(), unmapped() if mapping_depth() else contextlib.nullcontext():
                inputs = (unwrap(args[0]) if is_mapped(args[0]) else args[0][None]).detach().to_dense()
                self._keep(args[1], inputs if func is F.linear else _patches(inputs, output.shape, *args[1:], **kwargs))
        return output

    def _keep(self, weight: Tensor, vectors: Tensor) -> None:
        vectors, most = vectors.reshape(len(vectors), -1, vectors.shape[-1]), _VECTORS // _EXAMPLES
        if vectors.shape[1] > most:
            chosen = torch.randint(vectors.shape[1], (len(vectors), most, 1), device=vectors.device)
            vectors = vectors.take_along_dim(chosen, 1)
        self.vectors[weight].append(vectors.flatten(0, 1).clone())


def _patches(
    inputs: Tensor,
    output_shape: torch.Size,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    rank = weight.dim() - 2
    if isinstance(padding, str):
        padding = 0 if padding == "valid" else np.multiply(dilation, np.subtract(weight.shape[2:], 1)) / 2
    stride, padding, dilation = (
        np.ceil(np.resize(one, rank)).astype(int).tolist() for one in (stride, padding, dilation)
    )
    images = inputs.reshape(len(inputs), -1, *inputs.shape[-rank - 1 :])
    unused, shape = images.new_empty(*images.shape[:2], 1, *output_shape[-rank:]), torch.Size([1, *weight.shape[1:]])
    return Patches(unused, images, shape, stride, padding, dilation, 1).as_outer().right
