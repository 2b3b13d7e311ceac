"""Finds and opens image files. Each recipe says which formats it takes, and prepares the pixels itself."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from .errors import RecipeError
from .folders import visible_entries

MAX_PIXELS = 80_000_000

log = logging.getLogger(__name__)


def list_pictures(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The files with one of `suffixes`, at any depth and in order of name. A warning counts the other files."""
    files = list(_walk(folder))
    if others := [file for file in files if file.suffix.casefold() not in suffixes]:
        log.warning(f"Passed over {len(others):,} file(s) that are not named as images, such as {others[0]}.")
    return [file for file in files if file.suffix.casefold() in suffixes]


@contextlib.contextmanager
def open_picture(path: str | Path, formats: Sequence[str], needed_side: int | None = None) -> Iterator[Image.Image]:
    """The first frame, upright. A ValueError inside the block becomes a refusal that names the file."""
    try:
        with Image.open(path, formats=tuple(formats)) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has {file.width} × {file.height} pixels, and the limit is {MAX_PIXELS:,}")
            if needed_side:  # A large JPEG decodes several times faster at a reduced scale.
                file.draft(None, (needed_side, needed_side))
            yield ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RecipeError(f"Cannot read {path} as an image ({', '.join(formats)}): {error}") from error


def on_background(image: Image.Image, colour: str) -> Image.Image:
    """The image, with `colour` showing through its transparent parts."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA"))


def _walk(folder: Path) -> Iterator[Path]:
    for entry in visible_entries(folder):
        yield from _walk(entry) if entry.is_dir() else [entry]
