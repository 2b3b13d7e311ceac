"""Figures and tables as text for a terminal."""

import math
from collections.abc import Sequence


def figure(value: float, noise_std: float) -> str:
    """Show no more decimals than the noise leaves a meaning to."""
    decimals = 0 if isinstance(value, int) else min(6, max(0, 1 - math.floor(math.log10(noise_std or 1e-6))))
    return f"{value:z,.{decimals}f}"


def percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{100 * ratio:,.0f}%" if ratio >= 1 else f"{100 * ratio:.3g}%"


def printable(text: str) -> str:
    """Escape line breaks and terminal codes, so that a name cannot pass for another line of output."""
    return text if text.isprintable() else repr(text)[1:-1]


def rounded_down(bound: float) -> str:
    """A lower bound to two decimals, so that it is still a bound."""
    return f"{math.floor(100 * bound) / 100:.2f}"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first `text_columns` are aligned left, and the others right. One very long cell does not widen every row."""
    lines = [list(map(printable, row)) for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*lines, strict=True)]
    template = "  ".join(f"{{:{'<' if place < text_columns else '>'}{width}}}" for place, width in enumerate(widths))
    return "\n".join(template.format(*line).rstrip() for line in lines)
