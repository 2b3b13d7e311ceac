"""The report's charts. Each is a small panel, so that it reads on a phone without being scaled down."""

import io
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from lightning_dp.accounting.budget import rounded_up
from lightning_dp.text import rounded_down
from lightning_dp.tuning.report.audit_record import Audit
from lightning_dp.tuning.report.history import EPSILON, History
from lightning_dp.tuning.report.sweep_record import CosineGrid, Sweep

INK, MUTED, RULE, BLUE, TEAL, ORANGE, RED = "#1c2733", "#566474", "#e3e8ee", "#1f5fa8", "#0f766e", "#b45309", "#b42318"
_WIDTH, _HEIGHT = 4.7, 3.0
_MARKED_POINTS = 40
_LABEL_LENGTH = 26
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": MUTED,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 11,
    "grid.color": RULE,
    "legend.fontsize": 10,
    "legend.frameon": False,
    "lines.linewidth": 2,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "lightning-dp",  # the same folder gives the same page
    "text.color": INK,
    "text.parse_math": False,  # a `$` in a user's name is not a formula
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}


def style() -> AbstractContextManager[None]:
    """Draw and export within this, whatever the user's own matplotlib settings are."""
    return matplotlib.style.context(["default", _STYLE])


def svg(figure: Figure) -> str:
    """For use inside HTML: with no prolog, and none of the group ids that every figure repeats."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    body = text.getvalue().partition("<svg")[2].partition(">")[2]
    width, height = figure.get_size_inches() * 72
    return f'<svg viewBox="0 0 {width:g} {height:g}">' + re.sub(r'<g id="[^"]*"', "<g", body)


def accuracy_against_epsilon(sweep: Sweep) -> Figure:
    figure, axes = _panel("ε of one run (smaller is more private)", _short(sweep.metric), height=3.6)
    points = [point for point in sweep.curve if 0 < point.epsilon < math.inf]
    if sweep.baseline:
        axes.axhline(sweep.baseline.mean, color=MUTED, linestyle="--", linewidth=1.2, label="Not private")
        if sweep.tolerance:
            edge = sweep.baseline.mean + (-sweep.tolerance if sweep.maximises else sweep.tolerance)
            axes.axhspan(edge, sweep.baseline.mean, color=TEAL, alpha=0.1, lw=0, label=f"Within {sweep.tolerance:g}")
    epsilons, means, spreads = ([point[field] for point in points] for field in range(3))
    axes.errorbar(epsilons, means, spreads, color=BLUE, marker="o", capsize=3, elinewidth=1.2, label="Mean ± s.d.")
    if unsteady := [point for point in points if point.high_variance]:
        places = [point.epsilon for point in unsteady], [point.mean for point in unsteady]
        axes.plot(*places, "X", color=RED, markersize=9, zorder=3, label="High variance")
    if sweep.chosen and 0 < sweep.chosen.epsilon < math.inf:
        ring: dict[str, Any] = {"markersize": 14, "markerfacecolor": "none", "markeredgewidth": 2}
        axes.plot(sweep.chosen.epsilon, sweep.chosen.mean, "o", color=ORANGE, label="Chosen", **ring)
    if points:
        axes.set_xscale("log")
        axes.set_xticks(epsilons, [f"{epsilon:.3g}" for epsilon in epsilons])
        axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(0.1)
    figure.legend(loc="outside lower center", ncols=3, columnspacing=1, handlelength=1.5)
    return figure


def metric_as_budget_is_spent(history: History, metric: str, final: tuple[float, float] | None) -> Figure:
    figure, axes = _panel("ε spent so far", _short(metric))
    _line(axes, *history.series(metric, against=EPSILON), BLUE)
    if final:
        axes.plot(*final, "o", color=BLUE, markersize=8, clip_on=False)
        axes.annotate(f"{final[1]:.3f}", final, (-8, 6), textcoords="offset points", ha="right", weight="bold")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    return figure


def epsilon_over_time(history: History) -> Figure:
    figure, axes = _timeline(history, EPSILON, "ε spent", BLUE)
    if limit := history.limit:
        axes.axhline(limit, color=RED, linestyle="--", linewidth=1.2)
        place: dict[str, Any] = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
        axes.annotate(f"Limit: ε = {limit:g}", (0, limit), (6, 4), color=RED, **place)
        axes.set_ylim(top=max(1.15 * limit, axes.get_ylim()[1]))
    return figure


def over_time(history: History, name: str, label: str) -> Figure:
    return _timeline(history, name, label, TEAL)[0]


def bars(values: dict[str, float], label: str, colour: str) -> Figure:
    figure, axes = _panel(label, "", height=0.9 + 0.27 * max(2, len(values)))
    drawn = axes.barh(range(len(values)), list(values.values()), height=0.66, color=colour)
    axes.bar_label(drawn, fmt="%.4g", padding=3, fontsize=9)
    axes.set_yticks(range(len(values)), list(map(_short, values)), fontsize=9)
    axes.set(xlim=(0, 1.3 * max(values.values()) or 1), ylim=(max(2, len(values)) - 0.4, -0.6))
    axes.xaxis.set(major_locator=MaxNLocator(3), major_formatter="{x:g}")
    axes.grid(axis="y", visible=False)
    return figure


def cosine_grid(grid: CosineGrid) -> Figure:
    figure, axes = _panel("Noise multiplier σ", "Clip norm C", height=1.3 + 0.33 * len(grid.clip_norms))
    axes.grid(visible=False)
    axes.pcolormesh(grid.cosines, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for row, cosines in enumerate(grid.cosines):
        for column, cosine in enumerate(cosines):
            colour = "white" if cosine > 0.6 else INK
            axes.text(column + 0.5, row + 0.5, f"{cosine:.2f}", ha="center", va="center", color=colour, fontsize=9)
    for axis, values in ((axes.xaxis, grid.noise_multipliers), (axes.yaxis, grid.clip_norms)):
        axis.set_ticks([place + 0.5 for place in range(len(values))], [f"{value:.3g}" for value in values], fontsize=9)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_title("Not private", loc="right", color=RED, fontsize=10, weight="bold")
    return figure


def audit_range(audit: Audit) -> Figure:
    bounds = {"Found: ε is at least": float(rounded_down(audit.lower_bound))}
    if audit.has_claim:
        bounds["Claimed: ε is at most"] = float(rounded_up(audit.claimed))
    return bars(bounds, "ε", BLUE if audit.passed else RED)


def _panel(x_label: str, y_label: str, height: float = _HEIGHT) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _timeline(history: History, name: str, label: str, colour: str) -> tuple[Figure, Axes]:
    figure, axes = _panel("Epoch", label)
    epochs, values = history.series(name)
    _line(axes, epochs, values, colour)
    axes.set(xlim=(0, 1.03 * history.epochs[-1]["epoch"]), ylim=(0, 1.15 * max(values) or 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    starts = history.phase_starts()
    if len(starts) > 1:
        for phase, start in starts.items():
            axes.axvline(start, color=MUTED, linestyle=":", linewidth=1.2)
            axes.text(start, 1.02, f"Phase {phase}", transform=axes.get_xaxis_transform(), color=MUTED, fontsize=9)
    return figure, axes


def _line(axes: Axes, xs: Sequence[float], ys: Sequence[float], colour: str) -> None:
    axes.plot(xs, ys, color=colour, marker="o" if len(xs) <= _MARKED_POINTS else None)


def _short(name: str) -> str:
    """The end of a layer's name is what tells it from its neighbours."""
    return name if len(name) <= _LABEL_LENGTH else "…" + name[1 - _LABEL_LENGTH :]
