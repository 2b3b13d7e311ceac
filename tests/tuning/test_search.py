"""The search's decisions, on landscapes whose best point is known."""

import math
import random
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp.tuning.experiment import Candidate
from lightning_dp.tuning.goal import Goal, Scores
from lightning_dp.tuning.search import SettingsSearch, most_spent


def search(figure, start=1.0, sgd=False, epsilon=3.0, mode="max", noise=0.0, seed=0, seeds=3):
    """What was found, and the ε of each distinct trial. The baseline scores 1."""
    sign, draws, trials = 1 if mode == "max" else -1, random.Random(seed), {}

    def measure(stage, candidate, at, repeat):
        value = figure(**asdict(candidate), epsilon=at)
        return trials.setdefault((candidate, at, repeat), value and sign * (value + draws.gauss(0, noise)))

    goal = Goal(epsilon, seeds=seeds, metric="figure", mode=mode)
    found = SettingsSearch(goal, Scores([sign, sign]), measure).run(Candidate(start), epsilon or 3.0, sgd)
    return found, [at for _, at, _ in trials]


def peak(max_grad_norm, learning_rate_factor, schedule, epsilon):
    """Flat below a clip norm of 0.05, as with Adam once every gradient is clipped."""
    miss = math.log10(max(max_grad_norm, 0.05) / 6.3) ** 2 + math.log10(learning_rate_factor / 0.1) ** 2
    return 1 - 0.05 * miss - 0.03 * (schedule != "cosine") - 0.03 / epsilon


@pytest.mark.parametrize("mode", ["max", "min"])
@pytest.mark.parametrize("start", [2e-6, 0.02, 2.0, 200.0, 2e6])
def test_the_best_settings_are_found_from_any_clip_norm(start, mode):
    found, _ = search(peak, start, mode=mode, noise=0.001)
    assert found.settings == Candidate(6.3, 0.1, "cosine")
    assert found.epsilon == max(found.curve) == 3


def test_a_clip_norm_outside_the_usual_range_is_followed():
    found, _ = search(lambda max_grad_norm, **_: 1 - abs(math.log10(max_grad_norm / 1000)) / 100)
    assert found.settings.max_grad_norm == 1000


def test_with_sgd_the_clip_norm_and_the_rate_move_together():
    def ridge(max_grad_norm, learning_rate_factor, **_):
        return 1 - math.log10(max_grad_norm * learning_rate_factor / 10) ** 2 - math.log10(max_grad_norm) ** 2 / 50

    assert search(ridge, sgd=True)[0].settings == Candidate(1.0, 10.0)


@pytest.mark.parametrize(("cost", "smallest"), [(0.001, 0.1), (0.009, 0.5), (0.03, 2.0), (0.15, 8.0), (1.0, 8.0)])
def test_the_smallest_epsilon_within_the_tolerance_is_chosen(cost, smallest):
    found, _ = search(lambda epsilon, **_: 1.0 - cost / epsilon, epsilon=None)
    assert found.epsilon == smallest
    assert len(found.curve) > 1


def test_epsilon_is_chosen_again_once_the_rate_is_tuned():
    assert search(peak, 2.0, epsilon=None)[0].epsilon == 2


def test_settings_that_diverge_never_win():
    found, _ = search(lambda learning_rate_factor, **_: None if learning_rate_factor > 0.5 else learning_rate_factor)
    assert found.settings.learning_rate_factor == 0.32


def test_luck_seldom_changes_the_rate():
    found = [search(lambda **_: 1.0, noise=0.01, seed=seed)[0] for seed in range(200)]
    # The plain best of three would change it two times in three.
    assert sum(one.settings.learning_rate_factor != 1 for one in found) < 60


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(), st.sampled_from([None, 0.5, 20.0]), st.floats(1e-4, 1e4), st.integers(2, 4), st.floats(0, 0.1))
def test_no_search_spends_more_than_the_ledger_is_asked_for(seed, epsilon, start, seeds, slope):
    def rising(max_grad_norm, learning_rate_factor, **_):
        return 1 + slope * math.log10(max_grad_norm * learning_rate_factor**2)

    _, spent = search(rising, start, True, epsilon, noise=0.02, seed=seed, seeds=seeds)
    most_epsilon, most_trials = most_spent(Goal(epsilon, seeds=seeds), epsilon or 3.0)
    assert math.fsum(spent) <= most_epsilon
    assert len(spent) <= most_trials


def test_high_variance_is_flagged_against_the_tolerance():
    assert Goal(tolerance=0.02).varies_much(Scores([0.90, 0.92, 0.94]))
    assert not Goal(tolerance=0.02).varies_much(Scores([0.919, 0.92, 0.921]))
