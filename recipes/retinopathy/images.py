"""Turns a photograph from any camera into a square tensor, using nothing but that photograph."""

from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from ..errors import RecipeError
from ..npz import ArchivedImage
from ..pictures import list_pictures, on_background, open_picture

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
OTHER_IMAGE_SUFFIXES = (".avif", ".bmp", ".dcm", ".gif", ".heic", ".jfif", ".jp2", ".ppm", ".tif", ".tiff", ".webp")
BORDER_BRIGHTNESS = 16  # JPEG ringing and sensor noise in the black surround stay below this, of 255.


def load_image(source: str | Path | ArchivedImage, size: int) -> torch.Tensor:
    """Read a PNG or JPEG as uint8 RGB of shape (3, size, size), with its black border trimmed."""
    image = source.read().convert("RGB") if isinstance(source, ArchivedImage) else _read_rgb(source, size)
    retina = image.crop(image.convert("L").point(lambda value: 255 * (value > BORDER_BRIGHTNESS)).getbbox())
    scale = size / max(retina.size)
    width, height = (max(1, round(side * scale)) for side in retina.size)
    square = Image.new("RGB", (size, size))
    square.paste(
        retina.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0),
        ((size - width) // 2, (size - height) // 2),
    )
    return pil_to_tensor(square)


def list_images(folder: Path) -> list[Path]:
    """Every image at any depth, in order of name. One in another format is refused, so that none is lost unseen."""
    files = list_pictures(folder, IMAGE_SUFFIXES + OTHER_IMAGE_SUFFIXES)
    if other := next((file for file in files if file.suffix.casefold() not in IMAGE_SUFFIXES), None):
        raise RecipeError(f"{other} is not a PNG or JPEG image. Convert it, or move it away.")
    return files


def _read_rgb(path: str | Path, size: int) -> Image.Image:
    with open_picture(path, ("PNG", "JPEG"), needed_side=2 * size) as image:
        if image.mode.startswith("I"):  # `convert` would saturate 16-bit grey rather than scale it.
            image = image.point(lambda value: value / 257).convert("L")
        return on_background(image, "black").convert("RGB")
