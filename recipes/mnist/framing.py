"""Brings an image to the form that the wavelets expect, using nothing but that image."""

import torch
import torch.nn.functional as F

from .scattering import SIDE

TINY = 1e-12  # It keeps a blank image at zero.
MAX_SLANT = 1.0  # This is 45°. A flat shape has no meaningful slant, and would be torn apart.


def frame(images: torch.Tensor) -> torch.Tensor:
    """Takes (n, height, width), in any range and either polarity, to (n, 28, 28) with paper at 0 and ink up to 1."""
    border = torch.cat([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], dim=1)
    ink = images - border.median(dim=1).values.view(-1, 1, 1)
    ink = ink / ink.abs().amax(dim=(1, 2), keepdim=True).clamp(min=TINY)
    ink = torch.where(ink.sum(dim=(1, 2), keepdim=True) < 0, -ink, ink)
    if ink.shape[1:] == (SIDE, SIDE):
        return ink

    height, width = (max(1, round(side * SIDE / max(ink.shape[1:]))) for side in ink.shape[1:])
    ink = F.interpolate(ink.unsqueeze(1), (height, width), mode="bilinear", antialias=True).squeeze(1)
    left, top = (SIDE - width) // 2, (SIDE - height) // 2
    return F.pad(ink, (left, SIDE - width - left, top, SIDE - height - top))


def deskew(images: torch.Tensor) -> torch.Tensor:
    """Move the centre of each framed image's ink to the middle, and shear it upright."""
    mass = F.normalize(images.clamp(min=0).flatten(1), p=1).view(images.shape)

    def average(values: torch.Tensor) -> torch.Tensor:
        return (mass * values).sum(dim=(1, 2), keepdim=True)

    pixels = (2 * torch.arange(SIDE).to(images) + 1) / SIDE - 1  # `grid_sample` counts from -1 to 1.
    y, x = torch.meshgrid(pixels, pixels, indexing="ij")
    centre_x, centre_y = average(x), average(y)
    slant = average((x - centre_x) * (y - centre_y)) / average((y - centre_y) ** 2).clamp(min=TINY)
    sources = torch.stack([x + slant.clamp(-MAX_SLANT, MAX_SLANT) * y + centre_x, y + centre_y], dim=-1)
    return F.grid_sample(images.unsqueeze(1), sources, mode="bicubic", align_corners=False).squeeze(1)
