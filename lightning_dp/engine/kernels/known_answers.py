"""Runs the gradient kernels on small made-up operands, and compares them with torch on the CPU, in float64."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class WrongAnswer(Exception):
    """A kernel ran, but did not give the result that is known to be right."""


def expect(name: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> None:
    """No entry may be off by more than `tolerance` times the largest."""
    if not (actual.cpu().double() - expected).abs().max() <= tolerance * expected.abs().max():
        raise WrongAnswer(f"`{name}` gives a wrong answer")


def check_outer(outer: Any, device: torch.device, dtype: torch.dtype) -> None:
    """On a convolution with enough positions for several tiles."""
    left, images = _made_up((2, 12 * 11, 20), (2, 12, 11, 4))
    patches = F.unfold(images.permute(0, 3, 1, 2), 3, padding=1).unflatten(1, (4, 9)).permute(0, 3, 2, 1).flatten(2)
    each = left.mT @ patches
    operands = (left.to(device, dtype), images.to(device, dtype), outer.Window((12, 11), 4, 11, (3, 3), padding=(1, 1)))
    expect("write_out", outer.write_out(*operands, tf32=False), each, _tolerance(dtype))

    norms = outer.norms(*operands)
    expect("norms", norms.squared, each.square().sum((1, 2)))
    left_gram, right_gram = left @ left.mT, patches @ patches.mT
    weights = [_weight(left, right_gram), _weight(patches, left_gram)]
    # Only the bounds' size matters here: the error must cover both inner sums.
    least = (weights[0] * left.shape[2] + weights[1] * patches.shape[2]) * torch.finfo(torch.float32).eps
    expect("norms", norms.error.cpu().double().clamp(least, 10 * least), norms.error.cpu().double())

    total, factors = torch.ones(each.shape[1:], dtype=torch.float32, device=device), [0.25, 0.75]
    outer.add_weighted(total, total.new_tensor(factors), *operands)
    expect("add_weighted", total, 1 + factors[0] * each[0] + factors[1] * each[1])


def check_normalisation(normalisation: Any, device: torch.device, dtype: torch.dtype) -> None:
    pixels, grads, weight, bias = _made_up((2, 3, 5, 8), (2, 3, 5, 8), (8,), (8,))
    own_pixels, own_grads, own_weight, own_bias = (tensor.to(device, dtype) for tensor in (pixels, grads, weight, bias))
    sums = normalisation.layer_sums(own_grads.flatten(1, 2), own_pixels.flatten(1, 2), 1e-5, True)
    expect("layer_sums", torch.stack(sums, 1), _affine_gradients(grads, F.layer_norm(pixels, [8])))

    with torch.enable_grad():
        normalised = F.group_norm(pixels.requires_grad_().permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        (of_pixels,) = torch.autograd.grad(normalised, pixels, grads * weight)
    outputs, statistics = normalisation.group_forward(own_pixels, 2, own_weight, own_bias, 1e-5, torch.float32)
    expect("group_forward", outputs, normalised.detach() * weight + bias)
    of_inputs, sums = normalisation.group_backward(own_grads, own_pixels, 2, own_weight, statistics)
    expect("group_backward", of_inputs, of_pixels, _tolerance(dtype))
    expect("group_backward", sums, _affine_gradients(grads, normalised.detach()))


def _made_up(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Multiples of 1/8, which every floating-point type holds exactly, from a generator of their own."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-16, 17, shape, generator=generator, device="cpu").double() / 8 for shape in shapes]


def _weight(vectors: Tensor, gram: Tensor) -> Tensor:
    lengths = vectors.norm(dim=2)
    return torch.einsum("es,est,et->e", lengths, gram.abs(), lengths)


def _affine_gradients(grads: Tensor, normalised: Tensor) -> Tensor:
    return torch.stack([(grads * normalised).sum((1, 2)), grads.sum((1, 2))], 1)


def _tolerance(dtype: torch.dtype) -> float:
    """For a result that is stored in `dtype`."""
    return max(1e-4, 2 * torch.finfo(dtype).eps)
