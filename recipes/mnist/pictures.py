"""Reads image files to predict on."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import RecipeError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MAX_PIXELS = 80_000_000
WORKING_SIDE = 224  # far more detail than the model uses

log = logging.getLogger(__name__)


def list_pictures(folder: Path) -> list[Path]:
    """The images in a folder and its subfolders, by name, relative to it. Hidden files do not count."""
    files = sorted(file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir())
    files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    formats = Image.registered_extensions()
    pictures = [file for file in files if formats.get(file.suffix.lower()) in FORMATS]
    if not pictures:
        raise RecipeError(f"{folder} holds no image in any of these formats: {', '.join(FORMATS)}.")
    if others := sorted(set(files) - set(pictures)):
        log.warning("Passed over %d file(s) in %s that are not images, such as %s.", len(others), folder, others[0])
    return pictures


def read_picture(path: Path) -> np.ndarray:
    """Grey levels of shape (height, width, 1)."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(file)
        if image.has_transparency_data:  # on mid-grey, both black and white ink show
            image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
        image = image.convert("F")
        image.thumbnail((WORKING_SIDE, WORKING_SIDE), Image.Resampling.BOX)
        if not np.isfinite(pixels := np.asarray(image)).all():
            raise ValueError("it has a pixel that is NaN or infinite")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RecipeError(f"Cannot read {path} as an image ({', '.join(FORMATS)}): {error}") from error
    return pixels[..., None]
