"""Turns a photograph from any camera into a square tensor, using nothing but that photograph."""

from pathlib import Path

import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

from ..errors import RecipeError
from .archive import ArchivedImage

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_PIXELS = 80_000_000
BORDER_BRIGHTNESS = 16  # of 255: above JPEG ringing and sensor noise in the black surround


def load_image(source: str | Path | ArchivedImage, size: int) -> torch.Tensor:
    """Read a PNG or JPEG as uint8 RGB of shape (3, size, size), with its black border trimmed."""
    image = source.array.read(source.index).convert("RGB") if isinstance(source, ArchivedImage) else _open(source, size)
    retina = image.crop(image.convert("L").point(lambda value: 255 * (value > BORDER_BRIGHTNESS)).getbbox())
    scale = size / max(retina.size)
    width, height = (max(1, round(side * scale)) for side in retina.size)
    square = Image.new("RGB", (size, size))
    square.paste(
        retina.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0),
        ((size - width) // 2, (size - height) // 2),
    )
    return pil_to_tensor(square)


def _open(path: str | Path, size: int) -> Image.Image:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has {file.width} × {file.height} pixels, and the limit is {MAX_PIXELS:,}")
            file.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
            return _to_rgb(ImageOps.exif_transpose(file))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RecipeError(f"Cannot read {path} as a PNG or JPEG image: {error}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would saturate rather than scale
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")
