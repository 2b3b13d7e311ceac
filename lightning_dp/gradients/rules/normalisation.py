"""Normalisation layers: `normalise(x) * weight + bias`, with statistics from one example or from public buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_dp.gradients.arithmetic import precise, precise_dtype
from lightning_dp.gradients.forms import Dense
from lightning_dp.gradients.rules.registry import all_shared, detached, rule
from lightning_dp.gradients.tape import Tape

#: The layer itself, given its input, weight and bias.
Layer = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def _affine(tape: Tape, layer: Layer, input: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int) -> Any:
    """The weight spans the `trailing` last axes or, if that is zero, the channel axis."""
    if not all_shared(weight, bias):
        return NotImplemented
    whole, size = tape.whole(input), tape.size
    inputs = whole.reshape(-1, *whole.shape[-trailing:]) if trailing else whole.flatten(0, 1)
    summed = (1,) if trailing else (1, *range(3, inputs.dim() + 1))

    def of_bias(grad: Tensor, *_: Tensor) -> Dense:
        return Dense(grad.unflatten(0, (size, -1)).sum(summed, dtype=precise_dtype(grad.dtype)))

    def of_weight(grad: Tensor, inputs: Tensor) -> Dense:
        return of_bias(layer(precise(inputs), None, None).mul_(grad))

    output = tape.record(
        layer(inputs, detached(weight), detached(bias)), [(weight, of_weight), (bias, of_bias)], inputs
    )
    return tape.mapped(output.view(whole.shape) if trailing else output.unflatten(0, whole.shape[:2]))


@rule(F.layer_norm)
def layer_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.layer_norm(x, normalized_shape, weight, bias, eps)

    return _affine(tape, layer, input, weight, bias, len(normalized_shape))


@rule(F.rms_norm)
def rms_norm(
    tape: Tape, input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    def layer(x: Tensor, weight: Tensor | None, _: Tensor | None) -> Tensor:
        return F.rms_norm(x, normalized_shape, weight, eps)

    return _affine(tape, layer, input, weight, None, len(normalized_shape))


@rule(F.group_norm)
def group_norm(
    tape: Tape,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.group_norm(x, num_groups, weight, bias, eps)

    return _affine(tape, layer, input, weight, bias, trailing=0)


@rule(F.instance_norm)
def instance_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(tape, input, running_mean, running_var, weight, bias, eps=eps)

    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.instance_norm(x, weight=weight, bias=bias, eps=eps)

    return _affine(tape, layer, input, weight, bias, trailing=0)


@rule(F.batch_norm)
def batch_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **_: Any,
) -> Any:
    """In eval mode. Training mode is refused before it gets here."""
    if not all_shared(running_mean, running_var):
        return NotImplemented

    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        mean, variance = (s if s is None or weight is not None else precise(s) for s in (running_mean, running_var))
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    return _affine(tape, layer, input, weight, bias, trailing=0)
