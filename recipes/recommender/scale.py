"""What a rating means: which values are likes, and by how much."""

from dataclasses import dataclass

import numpy as np

CLICKS = 1.0  # Clicks are a scale of 0 and 1, and this is its top.
LIKED_SHARE = 0.8  # A like starts at 8 of 10, or 4 of 5.


@dataclass(frozen=True)
class Scale:
    """Ratings run from 0 to `top`, and one of `threshold` or more is a like."""

    top: float
    threshold: float

    @classmethod
    def up_to(cls, top: float, threshold: float | None = None) -> "Scale":
        return cls(top, round(LIKED_SHARE * top, 9) if threshold is None else threshold)

    @property
    def is_clicks(self) -> bool:
        return self.top == CLICKS

    def margins(self, ratings: np.ndarray) -> np.ndarray:
        """How far each rating is above the least like, in tenths of the scale. A like's margin is 0 or more."""
        return (10 * (ratings - self.threshold) / self.top).astype(np.float32)

    def __str__(self) -> str:
        return "a click" if self.is_clicks else f"a rating of {self.threshold:g} or more out of {self.top:g}"
