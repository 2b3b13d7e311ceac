"""How a lower bound is written."""

import math


def rounded_down(bound: float) -> str:
    """So that it is still a bound."""
    return f"{math.floor(100 * bound) / 100:.2f}"
