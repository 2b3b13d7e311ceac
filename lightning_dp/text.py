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
    """A key could hold a line break or a terminal's escape code."""
    return text if text.isprintable() else repr(text)[1:-1]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first `text_columns` are aligned left, and the others right. One very long key does not widen every row."""
    lines = [list(map(printable, row)) for row in (header, *rows)]
    widths = [min(60, max(map(len, column))) for column in zip(*lines, strict=True)]
    template = "  ".join(f"{{:{'<' if place < text_columns else '>'}{width}}}" for place, width in enumerate(widths))
    return "\n".join(template.format(*line) for line in lines)
