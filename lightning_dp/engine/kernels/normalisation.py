"""Per-example gradients of normalisation layers, and GroupNorm itself for channels-last images, which torch lacks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Numbers in one tile.
_TILE = 4096
# Channels that one GroupNorm program aims for: enough for whole memory transactions, few enough to fill the GPU.
_SPAN = 32
WIDEST_LAYER = 8192
LARGEST_GROUP = 128


@triton.jit(do_not_specialize=["positions"])
def _layer_sums(
    sums, grads, inputs, positions, eps, WIDTH: tl.constexpr, CENTRED: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    example, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    of_weight, of_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, RUN, ROWS):
        position = tl.program_id(1) * RUN + start + tl.arange(0, ROWS)[:, None]
        offset = (example * positions + position) * WIDTH + column[None, :]
        inside = (position < positions) & (column[None, :] < WIDTH)
        x = tl.load(inputs + offset, inside, other=0.0).to(tl.float32)
        grad = tl.load(grads + offset, inside, other=0.0).to(tl.float32)
        if CENTRED:
            x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
        of_weight += tl.where(inside, grad * x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        of_bias += grad
    tl.atomic_add(sums + example * 2 * WIDTH + column, tl.sum(of_weight, 0), column < WIDTH, sem="relaxed")
    tl.atomic_add(sums + (example * 2 + 1) * WIDTH + column, tl.sum(of_bias, 0), column < WIDTH, sem="relaxed")


def layer_sums(grads: Tensor, inputs: Tensor, eps: float, centred: bool) -> tuple[Tensor, ...]:
    """Each example's gradients of the weight and the bias, from [example, position, feature]."""
    size, positions, width = inputs.shape
    sums, columns = torch.zeros(size, 2, width, device=inputs.device), triton.next_power_of_2(width)
    rows = max(1, _TILE // columns)
    run = max(32, rows)
    grid = (size, triton.cdiv(positions, run))
    _layer_sums[grid](
        sums, grads.contiguous(), inputs.contiguous(), positions, eps, width, centred, run, rows, columns, num_warps=8
    )
    return sums.unbind(1)


@triton.jit
def _channels(C: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr):
    """A program takes the whole groups within SPAN channels of one image."""
    BLOCKS: tl.constexpr = (C + SPAN - 1) // SPAN
    lane = tl.arange(0, COLUMNS)
    channel = tl.program_id(0) % BLOCKS * SPAN + lane
    own = (lane < SPAN) & (channel < C)
    same_group = lane[:, None] // GROUP == lane[None, :] // GROUP
    return (tl.program_id(0) // BLOCKS).to(tl.int64), channel, own, same_group


@triton.jit
def _over_group(values, same_group):
    return tl.sum(tl.where(same_group, values[None, :], 0.0), 1)


@triton.jit
def _pixels(image, start, channel, own, positions, C: tl.constexpr, ROWS: tl.constexpr):
    pixel = start + tl.arange(0, ROWS)[:, None]
    return (image * positions + pixel) * C + channel[None, :], (pixel < positions) & own[None, :]


@triton.jit(do_not_specialize=["positions"])
def _group_forward(
    outputs, statistics, inputs, weight, bias, eps, positions, C: tl.constexpr, GROUP: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    image, channel, own, same_group = _channels(C, GROUP, SPAN, COLUMNS)
    # Moments about the middle pixel's mean, so that a large mean does not cancel the variance.
    middle = tl.load(inputs + (image * positions + positions // 2) * C + channel, own, other=0.0).to(tl.float32)
    origin = _over_group(middle, same_group) / GROUP
    first, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, positions, ROWS, num_stages=3):
        offset, inside = _pixels(image, start, channel, own, positions, C, ROWS)
        x = tl.where(inside, tl.load(inputs + offset, inside).to(tl.float32) - origin[None, :], 0.0)
        first += x
        second += x * x
    shift = _over_group(tl.sum(first, 0), same_group) / (positions * GROUP)
    variance = _over_group(tl.sum(second, 0), same_group) / (positions * GROUP) - shift * shift
    mean, inverse = origin + shift, tl.rsqrt(tl.maximum(variance, 0.0, tl.PropagateNan.ALL) + eps)
    tl.store(statistics + image * 2 * C + channel, mean, own)
    tl.store(statistics + (image * 2 + 1) * C + channel, inverse, own)
    scale, lift = inverse * tl.load(weight + channel, own), tl.load(bias + channel, own)
    for start in tl.range(0, positions, ROWS, num_stages=3):
        offset, inside = _pixels(image, start, channel, own, positions, C, ROWS)
        x = tl.load(inputs + offset, inside).to(tl.float32)
        tl.store(outputs + offset, (x - mean[None, :]) * scale[None, :] + lift[None, :], inside)


@triton.jit(do_not_specialize=["positions"])
def _group_backward(
    of_inputs, sums, grads, inputs, statistics, weight, positions, C: tl.constexpr, GROUP: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    image, channel, own, same_group = _channels(C, GROUP, SPAN, COLUMNS)
    mean = tl.load(statistics + image * 2 * C + channel, own, other=0.0)[None, :]
    inverse = tl.load(statistics + (image * 2 + 1) * C + channel, own, other=0.0)
    along, plain = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, positions, ROWS, num_stages=3):
        offset, inside = _pixels(image, start, channel, own, positions, C, ROWS)
        grad = tl.load(grads + offset, inside, other=0.0).to(tl.float32)
        along += grad * (tl.load(inputs + offset, inside, other=0.0).to(tl.float32) - mean)
        plain += grad
    of_weight, of_bias = tl.sum(along, 0) * inverse, tl.sum(plain, 0)
    tl.store(sums + image * 2 * C + channel, of_weight, own)
    tl.store(sums + (image * 2 + 1) * C + channel, of_bias, own)
    scale = tl.load(weight + channel, own, other=0.0) * inverse
    slope = _over_group(of_weight * scale, same_group) * inverse / (positions * GROUP)
    level = _over_group(of_bias * scale, same_group) / (positions * GROUP)
    for start in tl.range(0, positions, ROWS, num_stages=3):
        offset, inside = _pixels(image, start, channel, own, positions, C, ROWS)
        grad, x = tl.load(grads + offset, inside).to(tl.float32), tl.load(inputs + offset, inside).to(tl.float32)
        tl.store(of_inputs + offset, grad * scale[None, :] - (x - mean) * slope[None, :] - level[None, :], inside)


def _group_launch(pixels: Tensor, groups: int) -> tuple[tuple[int], tuple[int, ...]]:
    images, height, width, channels = pixels.shape
    positions, group = height * width, channels // groups
    span = min(channels, max(1, _SPAN // group) * group)
    columns = triton.next_power_of_2(span)
    rows = min(_TILE // columns, triton.next_power_of_2(positions))
    return (images * triton.cdiv(channels, span),), (positions, channels, group, span, rows, columns)


def group_forward(
    pixels: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """GroupNorm of contiguous [image, height, width, channel], and the statistics that `group_backward` needs."""
    outputs = torch.empty_like(pixels, dtype=dtype)
    statistics = torch.empty(len(pixels), 2, len(weight), device=pixels.device)
    grid, sizes = _group_launch(pixels, groups)
    _group_forward[grid](outputs, statistics, pixels, weight, bias, eps, *sizes, num_warps=8)
    return outputs, statistics


def group_backward(
    grads: Tensor, pixels: Tensor, groups: int, weight: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and [image, weight or bias, channel]."""
    of_inputs, sums = torch.empty_like(pixels), torch.empty_like(statistics)
    grid, sizes = _group_launch(pixels, groups)
    _group_backward[grid](of_inputs, sums, grads.contiguous(), pixels, statistics, weight, *sizes, num_warps=8)
    return of_inputs, sums
