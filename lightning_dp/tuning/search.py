"""The method: the clip norm, then ε, then the learning rate and its schedule. It knows nothing of training."""

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lightning_dp.tuning.experiment import Candidate
from lightning_dp.tuning.goal import Goal, Scores
from lightning_dp.tuning.learning_rate import SHAPES

EPSILONS = (0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)
STEP = math.sqrt(10)
_DECADES = range(-2, 2)  # the clip norms that are always tried lie between 0.01 and 100
_FURTHER_DECADES = 3
_FURTHEST_STEPS = 4
_FINALISTS = 3
_CLEAR_GAIN = 1.5  # in standard errors

#: Takes a stage's name, settings, ε and the number of the repeat. Gives the metric, or None for a run that diverged.
Measure = Callable[[str, Candidate, float, int], float | None]


@dataclass(frozen=True)
class SearchResult:
    """The winning settings and ε, and the scores at each ε that was confirmed."""

    settings: Candidate
    epsilon: float
    curve: dict[float, Scores]


class SettingsSearch:
    """Private runs are noisy, so settings change only for a gain that stands out from the spread between repeats."""

    def __init__(self, goal: Goal, baseline: Scores, measure: Measure) -> None:
        self._goal, self._baseline, self._measure = goal, baseline, measure

    def run(self, start: Candidate, epsilon: float, steps_grow_with_clip_norm: bool) -> SearchResult:
        """`epsilon` is the goal's, or else the one to choose the clip norm at."""
        settings = self._clip_norm_decade(start, epsilon)
        settings = self._best_of(
            "clip norm", settings, [_scale_clip_norm(settings, STEP), _scale_clip_norm(settings, 1 / STEP)], epsilon
        )
        if self._goal.epsilon is None:
            epsilon = self._rough_epsilon(settings)
        settings = self._line_search("learning rate", settings, epsilon, _scale_rate)
        if steps_grow_with_clip_norm:
            # Each alone sets the size of a step. Only together do they trade noise against bias.
            settings = self._line_search("C × rate fixed", settings, epsilon, _trade_clip_norm_for_rate)
        others = [replace(settings, schedule=name) for name in SHAPES if name != settings.schedule]
        settings = self._best_of("schedule", settings, others, epsilon)
        if self._goal.epsilon is None:
            return self._smallest_epsilon(settings, epsilon)
        return SearchResult(settings, epsilon, {e: self._confirm(settings, e) for e in _up_to(epsilon)})

    def _clip_norm_decade(self, start: Candidate, epsilon: float) -> Candidate:
        """A far start must not matter, and below the smallest gradient norm there may be no slope to follow."""

        def first_run(settings: Candidate) -> float:
            return self._first_run("clip norm", settings, epsilon)

        decade = math.floor(math.log10(start.max_grad_norm))
        tried = list(dict.fromkeys([start, *(_scale_clip_norm(start, 10.0 ** (power - decade)) for power in _DECADES)]))
        for _ in range(_FURTHER_DECADES):
            best, by_size = max(tried, key=first_run), sorted(tried, key=_clip_norm)
            if best not in (by_size[0], by_size[-1]):
                break
            tried.append(_scale_clip_norm(best, 10 if best == by_size[-1] else 0.1))
        finalists = sorted(tried, key=first_run, reverse=True)[:_FINALISTS]
        scores = {settings: self._repeat("clip norm", settings, epsilon) for settings in finalists}
        # Of those that tie, the largest. Noise shows on any validation set, but clipping bias falls on rare, hard
        # examples, of which a small one has few.
        error = statistics.median(one.std or 0 for one in scores.values()) * math.sqrt(2 / self._goal.seeds)
        merits = {settings: self._goal.merit(one.mean) for settings, one in scores.items()}
        best = max((s for s in finalists if merits[s] >= max(merits.values()) - error), key=_clip_norm)
        is_near = 0.05 < start.max_grad_norm / best.max_grad_norm < 20  # at most a decade
        return self._best_of("clip norm", start, [best], epsilon) if is_near else best

    def _line_search(
        self, stage: str, settings: Candidate, epsilon: float, move: Callable[[Candidate, float], Candidate]
    ) -> Candidate:
        """Try a step each way, and go on for as long as that gains."""
        factors = [STEP, 1 / STEP]
        for _ in range(_FURTHEST_STEPS):
            moves = {move(settings, factor): factor for factor in factors}
            if (winner := self._best_of(stage, settings, list(moves), epsilon)) == settings:
                break
            settings, factors = winner, [moves[winner]]
        return settings

    def _best_of(self, stage: str, incumbent: Candidate, challengers: Sequence[Candidate], epsilon: float) -> Candidate:
        """Each challenger runs once, and is repeated unless that leaves it far behind the incumbent."""
        merit, to_beat = self._goal.merit, self._repeat(stage, incumbent, epsilon)
        in_reach = merit(to_beat.mean) - 2 * (to_beat.std or 0)
        finalists = [settings for settings in challengers if self._first_run(stage, settings, epsilon) > in_reach]
        scores = {settings: self._repeat(stage, settings, epsilon) for settings in finalists}
        winners = [settings for settings in finalists if self._beats(scores[settings], to_beat)]
        return max(winners, key=lambda settings: merit(scores[settings].mean), default=incumbent)

    def _beats(self, challenger: Scores, incumbent: Scores) -> bool:
        error = math.hypot(challenger.std or 0, incumbent.std or 0) / math.sqrt(self._goal.seeds)
        return self._goal.merit(challenger.mean) > self._goal.merit(incumbent.mean) + _CLEAR_GAIN * error

    def _rough_epsilon(self, settings: Candidate) -> float:
        """Where to tune the learning rate. One run at each ε is enough for that."""
        enough = self._goal.merit(self._baseline.mean) - self._goal.tolerance
        return EPSILONS[bisect.bisect(EPSILONS[:-1], False, key=lambda e: self._first_run("ε", settings, e) >= enough)]

    def _smallest_epsilon(self, settings: Candidate, rough: float) -> SearchResult:
        """Go down to the first ε that misses the tolerance, and up to the first that meets it."""
        curve: dict[float, Scores] = {}

        def meets(epsilon: float) -> bool:
            curve[epsilon] = self._confirm(settings, epsilon)
            return self._goal.loss(curve[epsilon], self._baseline) <= self._goal.tolerance

        missed = next((e for e in reversed(EPSILONS) if e <= rough and not meets(e)), 0)
        met = next((e for e in EPSILONS if e > missed and meets(e)), None)
        if len(curve) == 1:  # the first tried was at an end, and one point shows no trend
            meets(EPSILONS[1] if met else EPSILONS[-2])
        chosen = met or max(curve, key=lambda epsilon: self._goal.merit(curve[epsilon].mean))
        return SearchResult(settings, chosen, dict(sorted(curve.items())))

    def _confirm(self, settings: Candidate, epsilon: float) -> Scores:
        """Score the settings on new repeats, since those that won a comparison were lucky on average."""
        return self._repeat("confirm", settings, epsilon, first=self._goal.seeds)

    def _repeat(self, stage: str, settings: Candidate, epsilon: float, first: int = 0) -> Scores:
        return Scores([self._measure(stage, settings, epsilon, first + n) for n in range(self._goal.seeds)])

    def _first_run(self, stage: str, settings: Candidate, epsilon: float) -> float:
        return self._goal.merit(self._measure(stage, settings, epsilon, 0))


def most_spent(goal: Goal, epsilon: float) -> tuple[float, int]:
    """Bounds on the summed ε and the number of trials of `SettingsSearch.run` from this `epsilon`."""
    clip_norm = 1 + len(_DECADES) + _FURTHER_DECADES + (1 + _FINALISTS) * (goal.seeds - 1) + 2 * goal.seeds
    later = (2 * (_FURTHEST_STEPS + 1) + len(SHAPES)) * goal.seeds
    if goal.epsilon is None:
        rough = math.ceil(math.log2(len(EPSILONS)))
        trials = [epsilon] * clip_norm + [max(EPSILONS)] * (rough + goal.seeds + later) + [*EPSILONS] * goal.seeds
    else:
        trials = [epsilon] * (clip_norm + later) + _up_to(epsilon) * goal.seeds
    return math.fsum(trials), len(trials)


def _up_to(epsilon: float) -> list[float]:
    """The two smaller budgets show what less would cost, for little more ε."""
    return [epsilon / 4, epsilon / 2, epsilon]


def _clip_norm(settings: Candidate) -> float:
    return settings.max_grad_norm


def _scale_clip_norm(settings: Candidate, factor: float) -> Candidate:
    return replace(settings, max_grad_norm=_scaled(settings.max_grad_norm, factor))


def _scale_rate(settings: Candidate, factor: float) -> Candidate:
    return replace(settings, learning_rate_factor=_scaled(settings.learning_rate_factor, factor))


def _trade_clip_norm_for_rate(settings: Candidate, factor: float) -> Candidate:
    return _scale_rate(_scale_clip_norm(settings, 1 / factor), factor)


def _scaled(value: float, factor: float) -> float:
    return value if factor == 1 else float(f"{value * factor:.2g}")
