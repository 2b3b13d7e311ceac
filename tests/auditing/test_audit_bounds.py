import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq, linprog
from scipy.stats import beta, binom, norm

from lightning_dp.accounting import Budget, Ledger
from lightning_dp.auditing.attack import Attack
from lightning_dp.auditing.bounds import Guesses, Mechanism, assumption_free_lower_bound, lower_bound, refutes

DELTA = 1e-5
EPSILONS = np.arange(-2, 12, 0.05)


def gaussian_deltas(mu, epsilons=EPSILONS):
    return norm.cdf(mu / 2 - epsilons / mu) - np.exp(epsilons) * norm.cdf(-mu / 2 - epsilons / mu)


def greatest_chance(guesses, epsilons, deltas):
    """Of so many correct guesses, over all distributions that the trade-off curve allows: a linear program."""
    counts, weight = np.arange(guesses.made + 1), 2 / guesses.canaries
    limits = [
        weight * (counts * (counts >= least) - math.exp(epsilon) * (guesses.made - counts) * (counts >= least - 1))
        for least in counts[1:]
        for epsilon in epsilons
    ]
    wanted, total = -1.0 * (counts >= guesses.correct), np.ones((1, len(counts)))
    return -linprog(wanted, limits, np.tile(deltas, guesses.made), total, [1]).fun


@settings(max_examples=25, deadline=None, derandomize=True)
@given(made=st.integers(8, 30), wrong=st.integers(0, 4), spare=st.integers(2, 10), mu=st.floats(0.05, 1.0))
def test_nothing_is_refuted_that_a_linear_program_can_achieve(made, wrong, spare, mu):
    guesses, epsilons = Guesses(made * spare, made, made - wrong), np.arange(0, 4, 0.25)
    deltas = gaussian_deltas(mu, epsilons)
    chance = greatest_chance(guesses, epsilons, deltas)
    assert chance <= 0.05 if refutes(guesses, epsilons, deltas) else chance > 0.005


@pytest.mark.parametrize("correct", [300, 420, 500])
def test_without_sampling_the_bound_matches_the_gaussian_closed_form(correct):
    guesses = Guesses(5000, 500, correct)
    mu = brentq(lambda mu: refutes(guesses, EPSILONS, gaussian_deltas(mu)) - 0.5, 0.01, 5, xtol=1e-4)
    expected = brentq(lambda epsilon: gaussian_deltas(mu, epsilon) - DELTA, 0, 30)
    assert 0.98 * expected < lower_bound(guesses, Mechanism(1.0, np.full(40, 7.0)), DELTA) < 1.005 * expected


def test_guessing_at_chance_shows_nothing():
    guesses = Guesses(5000, 500, 255)
    assert lower_bound(guesses, Mechanism(0.1, np.ones(20)), DELTA) == 0
    assert assumption_free_lower_bound(guesses, DELTA) == 0


@pytest.mark.parametrize("correct", [60, 75, 100])
def test_the_assumption_free_bound_is_clopper_pearson_at_delta_zero(correct):
    accuracy = beta.ppf(0.05, correct, 101 - correct)
    pure = assumption_free_lower_bound(Guesses(1000, 100, correct), 0)
    assert pure == pytest.approx(math.log(accuracy / (1 - accuracy)), abs=1e-3)
    assert assumption_free_lower_bound(Guesses(1000, 100, correct), 1e-4) < pure


def test_the_assumption_free_bound_allows_for_a_mechanism_that_fails_outright():
    """With probability δ for each canary, it publishes that canary's coin."""
    canaries, made, delta = 1000, 20, 0.02
    published = np.arange(made + 1)
    chances = np.diff(binom.cdf(published[:-1], canaries, delta / 2), prepend=0, append=1)
    alarm = next((c for c in published if assumption_free_lower_bound(Guesses(canaries, made, c), delta) > 0), made + 1)
    assert chances @ binom.sf(alarm - published - 1, made - published, 0.5) <= 0.05
    assert chances @ binom.sf(15 - published - 1, made - published, 0.5) > 0.05  # ignoring δ would alarm here


def planned(rate, steps, **options):
    terms = {"noise_multiplier": None, "decay": None, "budget": Budget(4.0, DELTA), "accountant": "pld"}
    sizes = {"units": 1000, "unit": "row", "batch_size": round(1000 * rate), "steps_per_epoch": 1, "steps": steps}
    return Ledger().plan_training(**sizes, **terms, **options)


@pytest.mark.parametrize(("rate", "steps"), [(1.0, 2), (0.2, 10), (0.02, 25)])
def test_a_correct_mechanism_raises_few_false_alarms(rate, steps):
    """Many independent audits of a simulated mechanism, side by side."""
    plan, random, audits, canaries = planned(rate, steps), np.random.default_rng(0), 200, 500
    included = random.random(audits * canaries) < 0.5
    attack = Attack(plan, len(included))
    for step in range(steps):
        gradients = plan.schedule.sigma(step) * random.standard_normal((1, 2, len(included)))
        gradients[0, 0] += included & (random.random(len(included)) < rate)
        attack.observe(gradients, np.ones(1))
    made = len(attack.guesses()) // audits
    best = np.argsort(-attack._scores.reshape(audits, canaries))[:, :made]
    correct = np.take_along_axis(included.reshape(audits, canaries), best, 1).sum(1)
    assert correct.mean() > 0.7 * made
    at_95_percent = int(np.quantile(correct, 0.95, method="higher"))
    assert 0 < lower_bound(Guesses(canaries, made, at_95_percent), attack.mechanism, DELTA) < 4
