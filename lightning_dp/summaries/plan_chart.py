"""A summary plan as a picture."""

import os
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from lightning_dp.text import figure, percent, printable

if TYPE_CHECKING:
    from lightning_dp.summaries.summary_plan import SummaryPlan

_MOST_LABELS = 12
_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#666666"


def draw(plan: "SummaryPlan", path: str | os.PathLike[str]) -> None:
    expected = [bucket.expected for bucket in plan.buckets]
    shown = [*expected, plan.smallest_total or 1]
    totals = np.array([min(shown) / 10, max(shown) * 10])

    canvas = Figure(figsize=(8, 4.8), layout="constrained")
    axes = canvas.add_subplot(xscale="log", yscale="log", xlabel="True total", ylabel="Error, relative to the total")
    axes.set_title(
        f"Discrete {plan.mechanism.title()} noise at ε = {plan.epsilon:.4g}, budget {plan.budget:,}, "
        f"scale {plan.scale:g}"
    )
    axes.plot(totals, plan.error_95 / totals, color=_GREY, linestyle=":", label="95th percentile, simulated")
    axes.plot(totals, plan.noise_std / totals, color=_BLUE, label="Standard deviation")
    axes.plot(totals, plan.mean_error / totals, color=_GREY, linestyle="--", label="Mean, simulated")
    smallest = figure(plan.smallest_total, plan.noise_std)
    axes.axhline(plan.relative_noise, color=_ORANGE, label=f"{percent(plan.relative_noise)}, met from {smallest}")
    if expected:
        noises = [bucket.relative_noise for bucket in plan.buckets]
        axes.plot(expected, noises, "o", color=_BLUE, label="Expected totals", rasterized=len(expected) > 1000)
    if len(expected) <= _MOST_LABELS:
        for bucket in plan.buckets:
            point = bucket.expected, bucket.relative_noise
            axes.annotate(printable(bucket.bucket)[:24], point, (5, 5), textcoords="offset points", parse_math=False)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda total, _: f"{total:,.12g}"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: percent(ratio)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False, loc="upper right")
    canvas.savefig(path, dpi=120)
