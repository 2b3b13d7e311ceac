"""Norms, weighted sums and per-example products of Σₜ leftₜ rightₜᵀ.

`left` is [example, position, row]. `right` is read as patches of channels-last images, so a convolution's patches
are never copied out. A linear layer is the case of 1×1 patches.

What the layer fixes is compiled in, as a `WINDOW`. What differs between batches is passed as `sizes`, so that a new
sequence length needs no new kernel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_dp.engine.rounding import GramSums, Norms


class Tiling(NamedTuple):
    """The block of the output that one Triton program computes, and its launch settings."""

    height: int
    width: int
    #: How many terms of the inner sum one iteration takes.
    step: int
    warps: int
    stages: int

    def fitted(self, rows: int, columns: int) -> "Tiling":
        height, width = (max(16, 1 << (length - 1).bit_length()) for length in (rows, columns))
        return self._replace(height=min(self.height, height), width=min(self.width, width))

    def tiles(self, rows: int, columns: int) -> int:
        return -(-rows // self.height) * -(-columns // self.width)

    def options(self) -> dict[str, int]:
        launch = {"num_warps": self.warps, "num_stages": self.stages}
        return {"HEIGHT": self.height, "WIDTH": self.width, "STEP": self.step, **launch}


# Chosen by timing on an H200. Each fits the shared memory of any GPU that is supported.
_FOR_NORMS = Tiling(128, 128, 64, 8, 3)
_FOR_PRODUCTS = Tiling(128, 64, 64, 4, 3)
_FOR_SUMS = Tiling(128, 64, 32, 4, 4)
# Enough programs to fill a large GPU several times over.
_PROGRAMS = 1600
# A Gram matrix is summed over this many features at a time, since its rounding error grows with that length.
_RUN = 1024
# Triton would otherwise compile again for a size of 1, and for a multiple of 16.
_SIZES = ["positions", "height", "width", "across"]


class Window(NamedTuple):
    """Where a patch lies in an image. Each pair is (vertical, horizontal)."""

    image: tuple[int, int]
    channels: int
    output_width: int
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)

    @classmethod
    def of_matrix(cls, positions: int, columns: int) -> "Window":
        return cls((positions, 1), columns, 1)

    @property
    def columns(self) -> int:
        return self.kernel[0] * self.kernel[1] * self.channels

    def constants(self) -> tuple[int, ...]:
        return self.channels, *self.kernel, *self.stride, *self.padding, *self.dilation


@triton.jit
def _patches(images, example, position, column, sizes, WINDOW: tl.constexpr):
    """A [position, column] tile, with columns in the order (kernel row, kernel column, channel)."""
    positions, height, width, across = sizes
    C: tl.constexpr = WINDOW[0]
    KW: tl.constexpr = WINDOW[2]
    COLUMNS: tl.constexpr = WINDOW[1] * KW * C
    position, column = position[:, None], column[None, :]
    inside = (position < positions) & (column < COLUMNS)
    if WINDOW[1] * KW * WINDOW[3] * WINDOW[4] == 1 and WINDOW[5] + WINDOW[6] == 0:  # a plain matrix
        pixels, offset = positions, position * C + column
    else:
        y = position // across * WINDOW[3] - WINDOW[5] + column // C // KW * WINDOW[7]
        x = position % across * WINDOW[4] - WINDOW[6] + column // C % KW * WINDOW[8]
        inside &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixels, offset = height * width, (y * width + x) * C + column % C
    return tl.load(images + tl.cast(example, tl.int64) * pixels * C + offset, inside, other=0.0)


@triton.jit
def _gram(source, example, first, second, sizes, WINDOW: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr):
    COLUMNS: tl.constexpr = WINDOW[0] * WINDOW[1] * WINDOW[2]
    gram = tl.zeros((first.shape[0], second.shape[0]), tl.float32)
    for run in range(0, COLUMNS, RUN):
        part = tl.zeros_like(gram)
        for start in range(run, tl.minimum(run + RUN, COLUMNS), STEP):
            column = start + tl.arange(0, STEP)
            above = _patches(source, example, first, column, sizes, WINDOW)
            part = tl.dot(above, _patches(source, example, second, column, sizes, WINDOW).T, part)
        gram += part
    return gram


@triton.jit
def _weighted_magnitudes(gram, of_first, of_second):
    return tl.sum(tl.sum(tl.abs(gram) * of_second[None, :], 1) * of_first)


@triton.jit(do_not_specialize=_SIZES)
def _norms(
    left, right, sums, lengths, positions, height, width, across, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    RUN: tl.constexpr, DIAGONAL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One tile's part of the `GramSums`. Those on the diagonal store the vectors' `lengths`, which the rest need."""
    sizes, tiles = (positions, height, width, across), (positions + HEIGHT - 1) // HEIGHT
    if DIAGONAL:
        example, row, column = tl.program_id(0) // tiles, tl.program_id(0) % tiles, tl.program_id(0) % tiles
    else:
        tile = tl.program_id(0)
        example, row, column = tile // (tiles * tiles), tile // tiles % tiles, tile % tiles
    if (row < column) | DIAGONAL:  # tiles are square, and both Gram matrices are symmetric
        first, second = row * HEIGHT + tl.arange(0, HEIGHT), column * WIDTH + tl.arange(0, WIDTH)
        of_left = _gram(left, example, first, second, sizes, LEFT, STEP, RUN)
        of_right = _gram(right, example, first, second, sizes, RIGHT, STEP, RUN)
        own_sums, left_lengths = sums + example * 5, lengths + example.to(tl.int64) * (2 * tiles * HEIGHT)
        right_lengths = left_lengths + tiles * HEIGHT
        if DIAGONAL:
            diagonal = first[:, None] == second[None, :]
            left_first = tl.sqrt(tl.sum(tl.where(diagonal, of_left, 0.0), 1))
            right_first = tl.sqrt(tl.sum(tl.where(diagonal, of_right, 0.0), 1))
            left_second, right_second = left_first, right_first
            tl.store(left_lengths + first, left_first)
            tl.store(right_lengths + first, right_first)
            tl.atomic_add(own_sums + 3, tl.sum(left_first * right_first), sem="relaxed")
            tl.atomic_add(own_sums + 4, tl.sum(left_first * left_first + right_first * right_first), sem="relaxed")
        else:
            left_first, left_second = tl.load(left_lengths + first), tl.load(left_lengths + second)
            right_first, right_second = tl.load(right_lengths + first), tl.load(right_lengths + second)
        COPIES: tl.constexpr = 1.0 if DIAGONAL else 2.0
        tl.atomic_add(own_sums, COPIES * tl.sum(tl.sum(of_left * of_right, 1)), sem="relaxed")
        tl.atomic_add(own_sums + 1, COPIES * _weighted_magnitudes(of_right, left_first, left_second), sem="relaxed")
        tl.atomic_add(own_sums + 2, COPIES * _weighted_magnitudes(of_left, right_first, right_second), sem="relaxed")


@triton.jit
def _product(
    left, right, example, row, column, sizes, LEFT: tl.constexpr, RIGHT: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    product = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for start in range(0, sizes[0], STEP):
        position = start + tl.arange(0, STEP)
        grads = _patches(left, example, position, row, sizes, LEFT)
        inputs = _patches(right, example, position, column, sizes, RIGHT)
        product = tl.dot(grads.T, inputs, product, input_precision=PRECISION)
    return product


@triton.jit
def _tile(LEFT: tl.constexpr, RIGHT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's rows and columns of the product, and which share of the examples is its own."""
    DOWN: tl.constexpr = (LEFT[0] + HEIGHT - 1) // HEIGHT
    COLUMNS: tl.constexpr = RIGHT[0] * RIGHT[1] * RIGHT[2]
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    row = tl.program_id(0) // ACROSS % DOWN * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)
    inside = (row[:, None] < LEFT[0]) & (column[None, :] < COLUMNS)
    return (
        row,
        column,
        row[:, None].to(tl.int64) * COLUMNS + column[None, :],
        inside,
        tl.program_id(0) // (DOWN * ACROSS),
    )


@triton.jit(do_not_specialize=["factors", "examples", "shares", *_SIZES])
def _add_weighted(
    total, left, right, factors, examples, shares, positions, height, width, across, LEFT: tl.constexpr,
    RIGHT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    sizes = (positions, height, width, across)
    row, column, offset, inside, share = _tile(LEFT, RIGHT, HEIGHT, WIDTH)
    weighted = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for example in range(share, examples, shares):
        # Scaled after the product, in float32. Scaling an operand would round it, and could raise its norm.
        product = _product(left, right, example, row, column, sizes, LEFT, RIGHT, STEP, "ieee")
        factor = tl.load(factors + example)
        weighted += tl.where(factor > 0, factor * product, 0.0)
    tl.atomic_add(total + offset, weighted, inside, sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def _write_out(
    output, left, right, positions, height, width, across, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sizes = (positions, height, width, across)
    row, column, offset, inside, example = _tile(LEFT, RIGHT, HEIGHT, WIDTH)
    product = _product(left, right, example, row, column, sizes, LEFT, RIGHT, STEP, PRECISION)
    tl.store(output + example.to(tl.int64) * (LEFT[0] * RIGHT[0] * RIGHT[1] * RIGHT[2]) + offset, product, inside)


def _shapes(left: Tensor, window: Window) -> tuple[Any, ...]:
    """The sizes, and both operands' windows."""
    sizes = [left.shape[1], *window.image, window.output_width]
    if window.image[0] == window.image[1]:  # Square images seldom vary, and dividing by a constant is quicker.
        sizes = [tl.constexpr(size) for size in sizes]
    return *sizes, Window.of_matrix(*left.shape[1:]).constants(), window.constants()


def norms(left: Tensor, right: Tensor, window: Window | None = None) -> Norms:
    (size, positions, rows), window = left.shape, window or Window.of_matrix(*right.shape[1:])
    tiling = _FOR_NORMS.fitted(positions, positions)
    tiles = triton.cdiv(positions, tiling.height)
    sums = left.new_zeros(size, len(GramSums._fields), dtype=torch.float32)
    lengths = sums.new_empty(size, 2, tiles * tiling.height)
    operands = (left.contiguous(), right.contiguous(), sums, lengths, *_shapes(left, window), _RUN)
    _norms[(size * tiles,)](*operands, DIAGONAL=True, **tiling.options())
    if tiles > 1:
        _norms[(size * tiles**2,)](*operands, DIAGONAL=False, **tiling.options())
    depths = [min(width, _RUN) + width // _RUN for width in (rows, window.columns)]
    return GramSums(*sums.unbind(1)).norms(positions, depths)


def add_weighted(total: Tensor, factors: Tensor, left: Tensor, right: Tensor, window: Window | None = None) -> None:
    """Onto a contiguous float32 matrix. An example whose factor is zero adds nothing, even if it is not finite."""
    window, tiling = window or Window.of_matrix(*right.shape[1:]), _FOR_SUMS.fitted(*total.shape)
    tiles = tiling.tiles(*total.shape)
    shares = max(1, min(len(left), _PROGRAMS // tiles))
    operands = (total, left.contiguous(), right.contiguous(), factors, len(left), shares)
    _add_weighted[(tiles * shares,)](*operands, *_shapes(left, window), **tiling.options())


def write_out(left: Tensor, right: Tensor, window: Window, tf32: bool) -> Tensor:
    """[example, row, column]."""
    shape = (left.shape[2], window.columns)
    tiling = _FOR_PRODUCTS.fitted(*shape)._replace(step=_FOR_PRODUCTS.step * 2 // left.itemsize)
    output, precision = left.new_empty(len(left), *shape), "tf32" if tf32 else "ieee"
    operands = (output, left.contiguous(), right.contiguous(), *_shapes(left, window))
    _write_out[(len(left) * tiling.tiles(*shape),)](*operands, PRECISION=precision, **tiling.options())
    return output
