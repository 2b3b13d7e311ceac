"""Normalisation layers: `normalise(x) * weight + bias`, with statistics from one example or from public buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dp.engine import kernels
from lightning_dp.engine.arithmetic import precise, precise_dtype
from lightning_dp.engine.forms import Dense
from lightning_dp.engine.rules import channels_last
from lightning_dp.engine.rules.registry import all_shared, detached, rule
from lightning_dp.engine.tape import Tape

#: The layer itself, given its input, weight and bias.
Layer = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
#: Each example's gradients of the weight and the bias, from the output's gradient and the input.
Sums = Callable[[Tensor, Tensor], Sequence[Tensor]]


def _tapped(tape: Tape, layer: Layer, inputs: Tensor, weight: Tensor | None, bias: Tensor | None, sums: Sums) -> Tensor:
    both: list[Tensor] = []

    def of(which: int) -> Callable[[Tensor, Tensor], Dense]:
        def formula(grad: Tensor, inputs: Tensor) -> Dense:
            if not both:  # The weight and the bias share one computation.
                both.extend(sums(grad, inputs))
            return Dense(both[which])

        return formula

    return tape.record(layer(inputs, detached(weight), detached(bias)), [(weight, of(0)), (bias, of(1))], inputs)


def _plain_sums(layer: Layer, size: int, axes: tuple[int, ...]) -> Sums:
    def sums(grad: Tensor, inputs: Tensor) -> list[Tensor]:
        terms = (layer(precise(inputs), None, None).mul_(grad), grad)
        if len(grad) == size and axes == (1,):  # There is nothing to add up, and `sum` would copy.
            return [precise(term) for term in terms]
        return [term.unflatten(0, (size, -1)).sum(axes, dtype=precise_dtype(term.dtype)) for term in terms]

    return sums


def _over_channels(tape: Tape, layer: Layer, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
    if not all_shared(weight, bias):
        return NotImplemented
    sums = _plain_sums(layer, tape.size, (1, *range(3, input.dim() + 1)))
    return tape.unfolded(_tapped(tape, layer, tape.whole(input).flatten(0, 1), weight, bias, sums))


def _over_features(
    tape: Tape, input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: Any, centred: bool
) -> Any:
    if not all_shared(weight, bias):
        return NotImplemented
    whole, size = tape.whole(input), tape.size
    inputs = whole.reshape(-1, *whole.shape[-len(shape) :])

    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.layer_norm(x, shape, weight, bias, eps) if centred else F.rms_norm(x, shape, weight, eps)

    def fused_sums(grad: Tensor, inputs: Tensor) -> Sequence[Tensor]:
        by_example = (tensor.reshape(size, -1, shape[0]) for tensor in (grad, inputs))
        return kernel.layer_sums(*by_example, eps, centred)

    kernel: Any = _kernel(inputs) if eps is not None and len(shape) == 1 else None
    sums = fused_sums if kernel and shape[0] <= kernel.WIDEST_LAYER else _plain_sums(layer, size, (1,))
    return tape.mapped(_tapped(tape, layer, inputs, weight, bias, sums).view(whole.shape))


def _kernel(tensor: Tensor) -> Any:
    suits = kernels.can_run(tensor) and tensor.dtype is not torch.float64
    return kernels.NORMALISATION.checked_for(tensor) if suits else None


@rule(F.layer_norm)
def layer_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    return _over_features(tape, input, normalized_shape, weight, bias, eps, centred=True)


@rule(F.rms_norm)
def rms_norm(
    tape: Tape, input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    return _over_features(tape, input, normalized_shape, weight, None, eps, centred=False)


class _FusedGroupNorm(torch.autograd.Function):
    """Its backward needs each image's weight gradients anyway, and hands them on."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, anchor: Tensor | None, listener: Any, kernel: Any, groups: int, *options: Any
    ) -> Tensor:
        pixels = images.movedim(1, -1).contiguous()
        outputs, statistics = kernel.group_forward(pixels, groups, *options)
        ctx.listener, ctx.kernel, ctx.groups = listener, kernel, groups
        ctx.save_for_backward(pixels, options[0], statistics)
        return outputs.movedim(-1, 1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pixels, weight, statistics = ctx.saved_tensors
        grad = grad.movedim(1, -1)
        of_pixels, sums = ctx.kernel.group_backward(grad, pixels, ctx.groups, weight, statistics)
        if ctx.listener:
            ctx.listener(sums)
        return of_pixels.movedim(-1, 1), *[None] * 8


def _has_channels_last_on_a_cpu(input: Tensor) -> bool:
    return input.is_cpu and input.dtype is torch.float32 and input.dim() > 2 and input.stride(1) < input.stride(-1)


def _group_kernel(tape: Tape, input: Tensor, groups: int) -> Any:
    if input.dim() == 4 and tape.channels_last and (kernel := _kernel(input)):
        return kernel if input.shape[1] <= kernel.LARGEST_GROUP * groups else None
    return channels_last if _has_channels_last_on_a_cpu(input) else None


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

    def of(which: int) -> Callable[[Tensor], Dense]:
        return lambda sums: Dense(
            sums[:, which] if len(sums) == size else sums[:, which].unflatten(0, (size, -1)).sum(1)
        )

    size, channels = tape.size, input.shape[1]
    fits = not channels % num_groups and all(part is None or part.shape == (channels,) for part in (weight, bias))
    if not (fits and all_shared(weight, bias) and (kernel := _group_kernel(tape, input, num_groups))):
        return _over_channels(tape, layer, input, weight, bias)
    images, listener = tape.whole(input).flatten(0, 1), tape.listener([(weight, of(0)), (bias, of(1))])
    dtype = torch.float32 if torch.is_autocast_enabled(images.device.type) else images.dtype
    scale = images.new_ones(channels) if weight is None else weight.detach().contiguous()
    shift = images.new_zeros(channels) if bias is None else bias.detach().contiguous()
    anchor = tape.anchor if listener else None
    return tape.unfolded(_FusedGroupNorm.apply(images, anchor, listener, kernel, num_groups, scale, shift, eps, dtype))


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
    if _has_channels_last_on_a_cpu(input) and input.shape[-1] > 1:  # The same numbers, with no change of layout.
        return group_norm(tape, input, input.shape[1], weight, bias, eps)

    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.instance_norm(x, weight=weight, bias=bias, eps=eps)

    return _over_channels(tape, layer, input, weight, bias)


@rule(F.batch_norm)
def batch_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    training: bool = False,
    **_: Any,
) -> Any:
    """In eval mode only: on a whole batch, training mode would mix examples."""
    if training or not all_shared(running_mean, running_var):
        return NotImplemented

    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        mean, variance = (s if s is None or weight is not None else precise(s) for s in (running_mean, running_var))
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    return _over_channels(tape, layer, input, weight, bias)
