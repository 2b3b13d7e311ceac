"""The σ of every step, fixed before the first. Training and accounting read the same object."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightning_dp.errors import PrivacyError, require_choice, require_integer, require_number

#: Takes a step, counted from 0, and the number of steps. Returns that step's σ, up to a factor.
ScheduleFunction = Callable[[int, int], float]

# Every value is stored in each checkpoint.
_MOST_VALUES = 2_000_000
_MOST_CURVE_LEVELS = 100


class Level(NamedTuple):
    """Steps whose σ lie close together. All are charged at the least, which can only overstate ε."""

    least_sigma: float
    most_sigma: float
    steps: int


@dataclass(frozen=True)
class Decay:
    """σ_t = σ₀·γᵗ, with t counted in epochs or steps from the end of the warm-up.

    Give `gamma`, or `final_ratio`: the last σ of the planned run over the first.
    """

    gamma: float | None = None
    final_ratio: float | None = None
    interval: str = "epoch"
    warmup_epochs: int = 0

    def __post_init__(self) -> None:
        if (self.gamma is None) == (self.final_ratio is None):
            raise PrivacyError(
                "Give exactly one of `gamma` (the factor on σ at each interval) and `final_ratio` "
                "(the last σ over the first)."
            )
        name = "final_ratio" if self.gamma is None else "gamma"
        object.__setattr__(self, name, require_number(name, getattr(self, name), above=0, at_most=1))
        object.__setattr__(self, "warmup_epochs", require_integer("warmup_epochs", self.warmup_epochs, at_least=0))
        require_choice("interval", self.interval, ("epoch", "step"))


@dataclass(frozen=True)
class Schedule:
    """A first σ, and either a decay over epochs of `steps_per_epoch` or a `curve` that gives every step's σ."""

    first_sigma: float
    decay: Decay | None = None
    steps_per_epoch: int = 1
    planned_steps: int | None = None  # where a `final_ratio` is reached, and then held
    then: "Schedule | None" = None  # the next phase, which takes over after `planned_steps`
    curve: tuple[float, ...] = ()  # each step's σ over the first; the last is held

    def __post_init__(self) -> None:
        require_number("noise_multiplier", self.first_sigma, at_least=0)
        require_integer("steps_per_epoch", self.steps_per_epoch, at_least=1)
        if self.curve and (self.decay or not (np.abs(np.log10(np.maximum(self.curve, 1e-300))) <= 6).all()):
            raise PrivacyError("A noise schedule must stay within a factor of a million of its first σ, with no decay.")
        if self.planned_steps is not None:
            require_integer("planned_steps", self.planned_steps, at_least=0)
        elif self.then is not None:
            raise PrivacyError("A phase that another follows needs a length.")
        elif self.decay is not None and self.decay.final_ratio is not None:
            raise PrivacyError(
                "`final_ratio` needs to know where the run ends. Set `max_epochs` or `max_steps`, or give `gamma`."
            )

    def sigma(self, step: int) -> float:
        """The noise multiplier of a step, counted from 0."""
        if self.then is not None and step >= self._end:
            return self.then.sigma(step - self._end)
        if self.curve:
            return self.first_sigma * self.curve[min(step, len(self.curve) - 1)]
        return self.first_sigma * self._gamma ** self._decays_before(step)

    @property
    def is_constant(self) -> bool:
        return not (self.decay or self.curve or self.then)

    def phase_from(self, start: int, steps: int) -> "Schedule":
        """The same decay, or that part of the curve, for one phase that starts at σ = 1."""
        part = self.curve[start : start + steps]
        return Schedule(1.0, self.decay, self.steps_per_epoch, steps, curve=tuple(value / part[0] for value in part))

    @property
    def boundaries(self) -> list[int]:
        """The step counts after which a new phase starts."""
        return [] if self.then is None else [self._end + later for later in (0, *self.then.boundaries)]

    def phase(self, step: int) -> int:
        """Which phase a step is in, both counted from 0."""
        return sum(step >= boundary for boundary in self.boundaries)

    def followed_by(self, phase: "Schedule") -> "Schedule":
        return replace(self, then=self.then.followed_by(phase) if self.then else phase)

    def with_last_phase_at(self, sigma: float) -> "Schedule":
        if self.then is None:
            return replace(self, first_sigma=sigma)
        return replace(self, then=self.then.with_last_phase_at(sigma))

    def levels(self, steps: int, horizon: int, width: float) -> list[Level]:
        """The first `steps` steps of a run of `horizon`, in levels within which log σ differs by about `width`."""
        own = min(steps, self._end) if self.then else steps
        if self.curve:
            level_of, least, most = _curve_levels(self.curve, width)
            counts = np.bincount(level_of[:own], minlength=len(least))
            counts[level_of[-1]] += max(0, own - len(level_of))
            least, most = self.first_sigma * least, self.first_sigma * most
            levels = list(map(Level, least.tolist(), most.tolist(), counts.tolist()))
        else:
            spans = self.spans(min(horizon, self._end) if self.then else horizon, width)
            taken = (range(span.start, min(span.stop, own)) for span in spans)
            levels = [Level(self.sigma(span[-1]), self.sigma(span[0]), len(span)) for span in taken if span]
        later = self.then.levels(steps - own, horizon - own, width) if self.then and steps > own else []
        return [level for level in levels if level.steps] + later

    def spans(self, steps: int, width: float) -> list[range]:
        """Split a decay's first `steps` steps into spans over which log σ falls by about `width` at most.

        Any split is sound, since each span is charged at its smallest σ. This one is tight where it counts: a
        step costs at least 1/σ², so spans widen with σ², and a few hundred cover any decay. They widen by
        doubling, because spans of equal length are cheap to compose.
        """
        edges = {0, steps}
        if self._gamma < 1:
            rate = -math.log(self._gamma)
            shortest = max(1, round(width / rate))
            last = self._decays_before(steps - 1)
            decays = last + 1
            while decays > 0:
                edges.add(min(steps, self._warmup + decays * self._period))
                doublings = math.log2(width / rate / shortest) + 2 * rate * (last + 1 - decays) / math.log(2)
                decays -= shortest * 2 ** int(min(max(doublings, 0), 64))
            edges.add(min(steps, self._warmup))
        return [range(start, stop) for start, stop in pairwise(sorted(edges))]

    def _decays_before(self, step: int) -> int:
        if self.planned_steps is not None and self.decay is not None and self.decay.final_ratio is not None:
            step = min(step, self.planned_steps - 1)
        return max(0, step - self._warmup) // self._period

    @property
    def _end(self) -> int:
        return self.planned_steps or 0

    @property
    def _gamma(self) -> float:
        if self.decay is None:
            return 1.0
        if self.decay.final_ratio is None:
            return self.decay.gamma or 1.0
        decays = self._decays_before(self._end)
        return self.decay.final_ratio ** (1 / decays) if decays else 1.0

    @property
    def _period(self) -> int:
        return self.steps_per_epoch if self.decay and self.decay.interval == "epoch" else 1

    @property
    def _warmup(self) -> int:
        return self.decay.warmup_epochs * self.steps_per_epoch if self.decay else 0


def tabulated(function: ScheduleFunction, steps: int | None) -> tuple[float, ...]:
    """The function's values over its first. Once they are stored, nothing that happens in the run can change them."""
    if steps is None or steps > _MOST_VALUES:
        raise PrivacyError(
            f"A noise schedule is evaluated for every step before the first, so the run must end within "
            f"{_MOST_VALUES:,} steps. Set `max_epochs` or `max_steps`, or use `NoiseDecay(gamma=...)`."
        )
    given = (function(step, max(1, steps)) for step in range(max(1, steps)))
    numbers = (value.item() if getattr(value, "ndim", None) == 0 else value for value in given)  # type: ignore[attr-defined]
    values = [require_number(f"function({step}, {steps})", value, above=0) for step, value in enumerate(numbers)]
    return tuple(value / values[0] for value in values)


@functools.lru_cache(maxsize=8)
def _curve_levels(curve: tuple[float, ...], width: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each step's level, and each level's least and greatest value. The order of releases does not matter to ε."""
    values = np.array(curve)
    heights = np.log(values / values.min())
    _, level_of = np.unique(heights // max(width, heights.max() / _MOST_CURVE_LEVELS), return_inverse=True)
    least, most = np.full(level_of.max() + 1, np.inf), np.zeros(level_of.max() + 1)
    np.minimum.at(least, level_of, values)
    np.maximum.at(most, level_of, values)
    return level_of, least, most
