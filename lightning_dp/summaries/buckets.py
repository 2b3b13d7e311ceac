"""A released summary report. All here follows from noised totals and public settings, and costs no more ε."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from lightning_dp.errors import PrivacyError
from lightning_dp.files import Format
from lightning_dp.summaries.discrete_noise import DiscreteNoise
from lightning_dp.summaries.distributions import margin
from lightning_dp.summaries.keys import Keys
from lightning_dp.tables.spreadsheet import as_csv
from lightning_dp.text import figure, percent, printable, table

SUMMARY_FORMAT = Format(version=1)


class Bucket(NamedTuple):
    """One key's noised total of one measure, in the measure's own units. `relative_noise` is None at a total of 0."""

    bucket: str
    measure: str
    metric: float
    low: float
    high: float
    noise_std: float
    relative_noise: float | None


@dataclass(frozen=True)
class Comparison:
    """`first` minus `second`. Equal totals would differ by at most `margin`, at the report's confidence."""

    first: str
    second: str
    measure: str
    difference: float
    margin: float
    p_value: float
    distinguishable: bool

    def __str__(self) -> str:
        difference, limit = (figure(value, self.margin) for value in (self.difference, self.margin))
        return printable(
            f"{self.first} against {self.second} ({self.measure}): {'' if self.distinguishable else 'not '}"
            f"distinguishable from noise. The difference is {difference} ± {limit} (p = {self.p_value:.2g})."
        )


class SummaryReport:
    """What `summary_report` returns: a `Bucket` for each key and measure. Its `str` is a table of them.

    Example:
        ```python
        print(summary_report("visits.csv", keys=["north", "south"], epsilon=1.0, scale=100))
        ```
    """

    def __init__(
        self, keys: Keys, measures: dict[str, float], noised: list[int], noise: DiscreteNoise, confidence: float
    ) -> None:
        self.measures, self.confidence = measures, confidence
        self.epsilon, self.delta = noise.epsilon, noise.delta
        self.mechanism, self.budget = noise.mechanism, noise.sensitivity
        # `noised` holds the measures of the first key, then those of the second, and so on, before scaling back.
        self._keys, self._noised, self._distribution = keys, noised, noise.distribution
        #: Before scaling back. Each bucket has its own, in its measure's units.
        self.noise_std = noise.distribution.std

    @functools.cached_property
    def buckets(self) -> list[Bucket]:
        reach = margin(self._distribution.tail, self.confidence)
        names = ((key, measure, scale) for key in self._keys.names for measure, scale in self.measures.items())
        return [
            Bucket(
                key,
                measure,
                _scaled_back(total, scale),
                _scaled_back(total - reach, scale),
                _scaled_back(total + reach, scale),
                self.noise_std / scale,
                self.noise_std / abs(total) if total else None,
            )
            for (key, measure, scale), total in zip(names, self._noised, strict=True)
        ]

    def bucket(self, key: Any, measure: str | None = None) -> Bucket:
        return self.buckets[self._place(key, measure)]

    def compare(self, first: Any, second: Any, measure: str | None = None) -> Comparison:
        """Whether two keys differ by more than the noise. It says nothing about chance in the data itself."""
        places = self._place(first, measure), self._place(second, measure)
        one, other = (self.buckets[place] for place in places)
        difference, scale = self._noised[places[0]] - self._noised[places[1]], self.measures[one.measure]
        return Comparison(
            one.bucket,
            other.bucket,
            one.measure,
            _scaled_back(difference, scale),
            _scaled_back(self._difference_margin, scale),
            self._distribution.difference_tail(abs(difference) - 1) if difference else 1.0,
            abs(difference) > self._difference_margin,
        )

    def to_dict(self) -> dict[str, Any]:
        names = ("epsilon", "delta", "mechanism", "budget", "noise_std", "confidence")
        settings = {name: getattr(self, name) for name in names} | {"measures": dict(self.measures)}
        return SUMMARY_FORMAT.stamp(settings | {"buckets": [bucket._asdict() for bucket in self.buckets]})

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.buckets).astype({"relative_noise": float})

    def to_csv(self) -> str:
        return as_csv(self.to_frame())

    def __str__(self) -> str:
        rows = [
            (
                bucket.bucket,
                bucket.measure,
                *(figure(value, bucket.noise_std) for value in (bucket.metric, bucket.low, bucket.high)),
                percent(bucket.relative_noise),
            )
            for bucket in self.buckets
        ]
        header = ("bucket", "measure", "metric", "low", "high", "relative noise")
        lines = [self.describe(), "", table([header, *rows], 2)]
        if all(bucket.low <= 0 for bucket in self.buckets):
            lines += ["", "No total stands out from the noise. If units add far less than the budget, raise the scale."]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<SummaryReport of {len(self._keys.names):,} declared keys at ε = {self.epsilon:g}>"

    def describe(self) -> str:
        stds = {measure: self.noise_std / scale for measure, scale in self.measures.items()}
        spreads = ", ".join(f"{figure(std, std)} ({measure})" for measure, std in stds.items())
        return (
            f"ε = {self.epsilon:g}, δ = {self.delta:g} for each unit, with a contribution budget of {self.budget:,}.\n"
            f"Discrete {self.mechanism.title()} noise of standard deviation {spreads}. "
            f"Intervals are at {100 * self.confidence:g}%."
        )

    @functools.cached_property
    def _difference_margin(self) -> int:
        return margin(self._distribution.difference_tail, self.confidence)

    def _place(self, key: Any, measure: str | None) -> int:
        names = list(self.measures)
        if measure not in names and (measure is not None or len(names) > 1):
            raise PrivacyError(f"`measure` must be one of {', '.join(map(repr, names))}, but is {measure!r}.")
        return self._keys.index(key) * len(names) + (0 if measure is None else names.index(measure))


def _scaled_back(total: int, scale: float) -> float:
    return total if scale == 1 else total / scale
