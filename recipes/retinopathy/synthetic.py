"""Drawings of a retina, so that the recipe runs with no data and no network. They have no medical meaning."""

import cmath
import math
import random

import torch
from PIL import Image, ImageDraw
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import pil_to_tensor

CANVAS = 128
EYES_PER_PATIENT = 2
GRADE_WEIGHTS = (40, 15, 20, 15, 10)
# The ranges of lesion counts overlap, so that no classifier is perfect.
LESIONS = ((0, 1), (1, 5), (3, 10), (8, 16), (12, 24))
HAEMORRHAGE, EXUDATE = (70, 5, 10), (250, 230, 110)


def synthetic_photographs(count: int, size: int, seed: str) -> TensorDataset:
    """`count` uint8 images with their grades: the two eyes of one patient after another. A seed fixes them."""
    rng = random.Random(seed)
    patients = rng.choices(range(len(GRADE_WEIGHTS)), GRADE_WEIGHTS, k=count)
    grades = [patients[index // EYES_PER_PATIENT] for index in range(count)]
    images = torch.empty(count, 3, size, size, dtype=torch.uint8)
    for image, grade in zip(images, grades, strict=True):
        image.copy_(pil_to_tensor(_draw(grade, rng).resize((size, size), Image.Resampling.BOX)))
    return TensorDataset(images, torch.tensor(grades))


def _draw(grade: int, rng: random.Random) -> Image.Image:
    red, green, blue = rng.randint(160, 220), rng.randint(70, 110), rng.randint(25, 55)
    image = Image.new("RGB", (CANVAS, CANVAS), (red, green, blue))
    pen = ImageDraw.Draw(image)

    def spot(centre: complex, radius: float, colour: tuple[int, int, int]) -> None:
        x, y = centre.real, centre.imag
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)

    middle = complex(CANVAS / 2, CANVAS / 2)
    optic_disc = middle + complex(rng.choice((-32, 32)), rng.uniform(-8, 8))
    for _ in range(7):
        pen.line(_vessel(optic_disc, rng), fill=(red - 45, green - 40, blue - 10), width=rng.randint(1, 2))
    spot(optic_disc, rng.uniform(8, 11), (245, 190, 130))
    for _ in range(rng.randint(*LESIONS[grade])):
        place = middle + cmath.rect(54 * math.sqrt(rng.random()), rng.uniform(0, math.tau))
        spot(place, rng.uniform(1.5, 3.5), rng.choice((HAEMORRHAGE, EXUDATE)))

    aperture = Image.new("L", image.size)
    ImageDraw.Draw(aperture).ellipse((0, 0, CANVAS - 1, CANVAS - 1), fill=255)
    return Image.composite(image, Image.new("RGB", image.size), aperture)


def _vessel(start: complex, rng: random.Random) -> list[tuple[float, float]]:
    heading, bend = rng.uniform(0, math.tau), rng.uniform(-0.2, 0.2)
    points = [start]
    for _ in range(10):
        heading += bend + rng.uniform(-0.3, 0.3)
        points.append(points[-1] + cmath.rect(9, heading))
    return [(point.real, point.imag) for point in points]
