"""GroupNorm in plain torch on [image, *space, channel], with the interface of the Triton kernels.

torch's CPU kernel for this layout is slow for small groups, and takes the variance as E[x²] − E[x]², which a large
mean ruins.
"""

import torch
from torch import Tensor


def group_forward(
    pixels: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output, and [image, mean or inverse deviation, channel]."""
    rows = pixels.flatten(1, -2)
    mean = _over_group(rows.mean(1, keepdim=True), groups)
    centred = rows - mean
    inverse = _over_group((centred * centred).mean(1, keepdim=True), groups).add(eps).rsqrt_()
    outputs = torch.addcmul(bias, centred, inverse * weight, out=centred)
    return outputs.view_as(pixels).to(dtype), torch.cat((mean, inverse), dim=1)


def group_backward(
    grads: Tensor, pixels: Tensor, groups: int, weight: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and [image, weight or bias, channel]."""
    mean, inverse = statistics.split(1, dim=1)
    grads, centred = grads.contiguous().flatten(1, -2), pixels.flatten(1, -2) - mean
    sums = torch.cat(((centred * grads).sum(1, keepdim=True) * inverse, grads.sum(1, keepdim=True)), dim=1)
    scale = inverse * weight
    slope, level = (_over_group(sums * scale, groups) / -centred.shape[1]).split(1, dim=1)
    of_inputs = torch.addcmul(level, centred, slope * inverse, out=centred).addcmul_(grads, scale)
    return of_inputs.view_as(pixels), sums


def _over_group(values: Tensor, groups: int) -> Tensor:
    """For each channel, the mean of its group."""
    grouped = values.unflatten(-1, (groups, -1))
    return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(-2)
