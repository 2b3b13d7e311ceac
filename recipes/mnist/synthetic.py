"""Digits drawn with a shaky pen, so that the recipe runs with no data and no network."""

import random

import numpy as np
from PIL import Image, ImageDraw

from .archives import Digits
from .scattering import SIDE

CANVAS = 2 * SIDE
# The points that the pen visits for each digit, as x and y on a grid of 5 × 9.
STROKES = (
    "20 02 06 28 46 42 20",
    "12 20 28",
    "02 20 42 34 08 48",
    "01 20 42 24 46 28 07",
    "45 05 30 38",
    "40 10 04 34 46 28 07",
    "30 03 07 28 46 24 05",
    "00 40 18",
    "20 02 46 28 06 42 20",
    "42 24 02 20 42 38",
)


def synthetic_digits(count: int, seed: str) -> Digits:
    """The same seed gives the same drawings."""
    rng = random.Random(seed)
    labels = rng.choices(range(len(STROKES)), k=count)
    return Digits(np.stack([_draw(digit, rng) for digit in labels])[..., None], np.array(labels))


def _draw(digit: int, rng: random.Random) -> np.ndarray:
    width, height, slant = rng.uniform(4, 7), rng.uniform(4, 5), rng.uniform(-1.5, 1.5)
    points = []
    for point in STROKES[digit].split():
        x, y = rng.gauss(int(point[0]) - 2, 0.5), rng.gauss(int(point[1]) - 4, 0.5)
        points.append((CANVAS / 2 + width * x + slant * y, CANVAS / 2 + height * y))
    image = Image.new("L", (CANVAS, CANVAS))
    ImageDraw.Draw(image).line(points, fill=255, width=rng.randint(3, 6), joint="curve")
    return np.asarray(image.reduce(CANVAS // SIDE))
