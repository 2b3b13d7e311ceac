"""What a summary report's noise will do to totals that you expect. No data is read, and no ε is spent."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_dp.errors import PrivacyError, require_number
from lightning_dp.summaries.aggregation import checked_scale
from lightning_dp.summaries.bounding import DEFAULT_BUDGET, checked_budget
from lightning_dp.summaries.buckets import SUMMARY_FORMAT
from lightning_dp.summaries.discrete_noise import (
    DISTRIBUTIONS,
    SMALLEST_EPSILON,
    DiscreteNoise,
    checked_delta,
    epsilon_of,
)
from lightning_dp.summaries.keys import Keys
from lightning_dp.summaries.table_input import check_decimal, is_table, read_source
from lightning_dp.tables.cells import Column, read_numbers
from lightning_dp.tables.public_lists import refuse_extract
from lightning_dp.tables.spreadsheet import as_csv
from lightning_dp.text import figure, percent, printable, table

SIMULATIONS = 10_000
_MOST_LABELS = 12
_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#666666"


class BucketForecast(NamedTuple):
    """For one expected total. The errors are relative to it: their mean and 95th percentile in simulated reports."""

    bucket: str
    expected: float
    relative_noise: float
    mean_error: float
    error_95: float
    epsilon_needed: float


@dataclass(frozen=True)
class SummaryPlan:
    """What `plan_summary` returns.

    `smallest_total` meets the target at `epsilon`. `epsilon_needed` makes every expected total meet it.
    `noise_std` and the simulated errors, `mean_error` and `error_95`, are in the measure's own units.

    Example:
        ```python
        print(plan_summary({"north": 5000}, relative_noise=0.05, scale=100))
        ```
    """

    epsilon: float
    delta: float
    mechanism: str
    budget: int
    scale: float
    relative_noise: float
    noise_std: float
    mean_error: float
    error_95: float
    smallest_total: float
    epsilon_needed: float | None
    buckets: list[BucketForecast]

    def to_dict(self) -> dict[str, Any]:
        return SUMMARY_FORMAT.stamp(vars(self) | {"buckets": [bucket._asdict() for bucket in self.buckets]})

    def to_csv(self) -> str:
        return as_csv(pd.DataFrame(self.buckets, columns=list(BucketForecast._fields)))

    def save_chart(self, path: str | os.PathLike[str]) -> None:
        """The file's suffix chooses the format, such as .png or .svg."""
        from matplotlib.figure import Figure  # It is slow to import.

        expected = [bucket.expected for bucket in self.buckets]
        shown = [*expected, self.smallest_total or 1]
        totals = np.array([min(shown) / 10, max(shown) * 10])

        canvas = Figure(figsize=(8, 4.8), layout="constrained")
        axes = canvas.add_subplot(
            xscale="log", yscale="log", xlabel="True total", ylabel="Error, relative to the total"
        )
        axes.set_title(
            f"Discrete {self.mechanism.title()} noise at ε = {self.epsilon:.4g}, budget {self.budget:,}, "
            f"scale {self.scale:g}"
        )
        axes.plot(totals, self.error_95 / totals, color=_GREY, linestyle=":", label="95th percentile, simulated")
        axes.plot(totals, self.noise_std / totals, color=_BLUE, label="Standard deviation")
        axes.plot(totals, self.mean_error / totals, color=_GREY, linestyle="--", label="Mean, simulated")
        smallest = figure(self.smallest_total, self.noise_std)
        axes.axhline(self.relative_noise, color=_ORANGE, label=f"{percent(self.relative_noise)}, met from {smallest}")
        if expected:
            noises = [bucket.relative_noise for bucket in self.buckets]
            axes.plot(expected, noises, "o", color=_BLUE, label="Expected totals", rasterized=len(expected) > 1000)
        if len(expected) <= _MOST_LABELS:
            for bucket in self.buckets:
                point = bucket.expected, bucket.relative_noise
                axes.annotate(
                    printable(bucket.bucket)[:24], point, (5, 5), textcoords="offset points", parse_math=False
                )
        axes.xaxis.set_major_formatter(lambda total, _: f"{total:,.12g}")
        axes.yaxis.set_major_formatter(lambda ratio, _: percent(ratio))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        axes.legend(frameon=False, loc="upper right")
        canvas.savefig(path, dpi=120)

    def describe(self) -> str:
        target, smallest = percent(self.relative_noise), figure(self.smallest_total, self.noise_std)
        lines = [
            f"At ε = {self.epsilon:.4g}, with a budget of {self.budget:,} and a scale of {self.scale:g}, discrete "
            f"{self.mechanism.title()} noise has standard deviation {figure(self.noise_std, self.noise_std)}.",
            f"That is at most {target} of any total of {smallest} or more.",
        ]
        if self.buckets:
            lines.append(f"Keeping it within {target} of every expected total needs ε = {self.epsilon_needed:,.4g}.")
        return "\n".join(lines)

    def __str__(self) -> str:
        header = ("bucket", "expected", "relative noise", "mean error", "95% of errors below", "ε needed")
        rows = [
            (key, f"{expected:,.12g}", *map(percent, errors), f"{epsilon:,.4g}")
            for key, expected, *errors, epsilon in self.buckets
        ]
        return f"{self.describe()}\n\n{table([header, *rows], 1)}" if rows else self.describe()


def plan_summary(
    expected: Any = None,
    epsilon: float | None = None,
    *,
    relative_noise: float = 0.05,
    budget: int = DEFAULT_BUDGET,
    scale: float = 1.0,
    mechanism: str = "laplace",
    delta: float | None = None,
    decimal: str | None = None,
) -> SummaryPlan:
    """Plan one measure of a `summary_report`, whose other arguments it shares. It reads no data and costs no ε.

    Args:
        expected: Totals that you expect, before scaling: a number, a list, a dict by key, or a table with the columns
            `key` and `expected`. They are printed as they are, so they must not be computed from the private data.
        epsilon: By default, the ε that the expected totals need.
        relative_noise: The target for the noise's standard deviation over a total.
        decimal: `"."` or `","`, where a number in text, such as 1,234, could be read in two ways.

    Returns:
        The noise to expect, and the ε that each total needs.

    Example:
        ```python
        print(plan_summary({"north": 5000, "south": 800}, relative_noise=0.05, scale=100).epsilon_needed)
        ```
    """
    if expected is None and epsilon is None:
        raise PrivacyError("A plan needs `epsilon`, or the `expected` totals, or both.")
    target = require_number("relative_noise", relative_noise, at_least=1e-9, below=1)
    budget, scale = checked_budget(budget), checked_scale("scale", scale)
    delta = checked_delta(mechanism, delta)
    check_decimal(decimal, expected)

    @functools.cache
    def epsilon_for(total: float) -> float:
        distribution = DISTRIBUTIONS[mechanism].with_std(total * scale * target)
        return max(SMALLEST_EPSILON, epsilon_of(mechanism, distribution.scale, budget, delta))

    totals = {} if expected is None else _read_expected(expected, decimal)
    needed = epsilon_for(min(totals.values())) if totals else None
    noise = DiscreteNoise.checked(mechanism, needed if epsilon is None else epsilon, delta, budget)  # type: ignore[arg-type]
    errors = np.abs(noise.sample(SIMULATIONS)) / scale  # the noise does not depend on the total, so one sample serves
    std, mean, high = noise.distribution.std / scale, float(errors.mean()), float(np.quantile(errors, 0.95))
    buckets = [
        BucketForecast(key, total, std / total, mean / total, high / total, epsilon_for(total))
        for key, total in totals.items()
    ]
    return SummaryPlan(
        noise.epsilon, delta, mechanism, budget, scale, target, std, mean, high, std / target, needed, buckets
    )


def _read_expected(expected: Any, decimal: str | None) -> dict[str, float]:
    if is_table(expected):
        source = read_source(expected, "expected", ["key", "expected"])
        refuse_extract(source, ["key", "expected"], ["unit"])
        keys, column = source.column("key"), source.column("expected")
    else:
        by_key = dict(expected.items()) if isinstance(expected, Mapping | pd.Series) else None
        values = [expected] if isinstance(expected, Real) else expected if by_key is None else by_key.values()
        column = Column.of("", "expected", values)
        keys = Column.of("`expected`", "key", list(by_key or range(1, len(column.cells) + 1)))
    totals = read_numbers(column, decimal)
    column.refuse(
        (totals < 1e-30) | (totals > 1e30), "must be above 0 (1e-30 to 1e30), for noise to be relative to it."
    )
    return dict(zip(Keys(keys).names, totals.tolist(), strict=True))
