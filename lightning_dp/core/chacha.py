"""Gaussian noise on the GPU, from the ChaCha20 stream cipher (RFC 8439). Import it only where Triton is present."""

import struct

import triton
import triton.language as tl
from torch import Tensor

KEY_BYTES = 32
LANES = 256
_NORMALS_PER_BLOCK = 8


@triton.jit
def _rotate(word, BITS: tl.constexpr):
    return (word << BITS) | (word >> (32 - BITS))


@triton.jit
def _quarter_round(a, b, c, d):
    a += b
    d = _rotate(d ^ a, 16)
    c += d
    b = _rotate(b ^ c, 12)
    a += b
    d = _rotate(d ^ a, 8)
    c += d
    return a, _rotate(b ^ c, 7), c, d


@triton.jit
def block(counter, k0, k1, k2, k3, k4, k5, k6, k7):
    """The 16 words of the key stream at each `counter`. Every key is used once, so the nonce is zero."""
    zero = tl.zeros(counter.shape, tl.uint32)
    s0, s1, s2, s3 = zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574
    s4, s5, s6, s7 = zero + k0.to(tl.uint32), zero + k1.to(tl.uint32), zero + k2.to(tl.uint32), zero + k3.to(tl.uint32)
    s8, s9, sa, sb = zero + k4.to(tl.uint32), zero + k5.to(tl.uint32), zero + k6.to(tl.uint32), zero + k7.to(tl.uint32)
    sc = counter.to(tl.uint32)
    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, xa, xb, xc, xd, xe, xf = s8, s9, sa, sb, sc, zero, zero, zero
    for _ in range(10):
        x0, x4, x8, xc = _quarter_round(x0, x4, x8, xc)
        x1, x5, x9, xd = _quarter_round(x1, x5, x9, xd)
        x2, x6, xa, xe = _quarter_round(x2, x6, xa, xe)
        x3, x7, xb, xf = _quarter_round(x3, x7, xb, xf)
        x0, x5, xa, xf = _quarter_round(x0, x5, xa, xf)
        x1, x6, xb, xc = _quarter_round(x1, x6, xb, xc)
        x2, x7, x8, xd = _quarter_round(x2, x7, x8, xd)
        x3, x4, x9, xe = _quarter_round(x3, x4, x9, xe)
    return (
        x0 + s0, x1 + s1, x2 + s2, x3 + s3, x4 + s4, x5 + s5, x6 + s6, x7 + s7,
        x8 + s8, x9 + s9, xa + sa, xb + sb, xc + sc, xd, xe, xf,
    )  # fmt: skip


@triton.jit
def _uniform(high, low, dtype: tl.constexpr):
    """In (0, 1], from 64 bits. That carries the normal's tail out to 9.5σ."""
    return (high.to(dtype) + (low.to(dtype) + 0.5) * 2.0**-32) * 2.0**-32


@triton.jit(do_not_specialize=["count", "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7"])
def _add_normal(values, count, std, then_scale: tl.float64, k0, k1, k2, k3, k4, k5, k6, k7, LANES: tl.constexpr):
    dtype: tl.constexpr = values.dtype.element_ty
    program, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    words = block(program * LANES + lane, k0, k1, k2, k3, k4, k5, k6, k7)
    spread, scale = tl.load(std).to(dtype), tl.cast(then_scale, dtype)
    for pair in tl.static_range(4):  # Box-Muller
        radius = spread * tl.sqrt(tl.maximum(-2 * tl.log(_uniform(words[4 * pair], words[4 * pair + 1], dtype)), 0.0))
        angle = (_uniform(words[4 * pair + 2], words[4 * pair + 3], dtype) - 0.5) * 6.283185307179586
        for half in tl.static_range(2):
            index = (program * 8 + 2 * pair + half) * LANES + lane
            noise = radius * (tl.sin(angle) if half else tl.cos(angle))
            tl.store(values + index, (tl.load(values + index, index < count) + noise) * scale, index < count)


def add_normal(values: Tensor, std: Tensor, then_scale: float, key: bytes) -> None:
    """In place on a flat tensor: (values + N(0, std²)) · then_scale."""
    grid = (triton.cdiv(len(values), LANES * _NORMALS_PER_BLOCK),)
    _add_normal[grid](values, len(values), std, then_scale, *struct.unpack("<8i", key), LANES)
