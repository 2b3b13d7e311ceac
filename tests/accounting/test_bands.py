import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.linalg import toeplitz

from lightning_dp import PrivacyError
from lightning_dp.accounting import Budget, Decay
from lightning_dp.accounting.bands import band_weights, expected_error
from tests.accounting.helpers import composed, planned, reloaded, train, trained


def error_of(weights, steps):
    design = np.tril(toeplitz(np.pad(weights, (0, steps))[:steps]))
    return np.linalg.norm(np.tri(steps) @ np.linalg.inv(design)) / steps**0.5


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(1, 32), st.integers(1, 150))
def test_the_weights_have_length_one_and_no_neighbour_has_less_error(bands, steps):
    weights = band_weights(bands, steps)
    assert np.linalg.norm(weights) == pytest.approx(1, abs=1e-12)
    assert expected_error(bands, steps) == pytest.approx(error_of(weights, steps))
    for other in weights + 0.01 * np.random.default_rng(0).normal(size=(5, bands)):
        assert error_of(other / np.linalg.norm(other), steps) > expected_error(bands, steps) * (1 - 1e-4)


@pytest.mark.parametrize(("bands", "steps"), [(32, 40), (32, 10**6), (200, 5000), (2, 10**5)])
def test_long_and_wide_designs_beat_independent_noise(bands, steps):
    assert expected_error(bands, steps) < 0.75 * expected_error(1, steps)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("bands", "cycles"), [(2, 51), (8, 13), (19, 6)])
def test_epsilon_is_that_of_one_step_in_each_cycle_at_the_higher_rate(bands, cycles):
    ledger, opacus = trained(budget=Budget(4.0), bands=bands, steps=101), PRVAccountant()
    opacus.history = [(ledger.plan.schedule.first_sigma, 0.05 * bands, cycles)]
    assert 3.98 <= reloaded(ledger).epsilon() <= 4
    assert ledger.epsilon() == pytest.approx(opacus.get_epsilon(1e-5) - 0.01, abs=0.01)


def test_a_budget_halts_at_the_end_of_the_last_cycle_it_can_pay_for():
    ledger = trained(budget=Budget(3.0), noise_multiplier=2.0, bands=4, steps=1000)
    cycles, rest = divmod(ledger.steps, 4)
    assert rest == 0
    assert composed([(2.0, 0.2)] * cycles) <= 3 < composed([(2.0, 0.2)] * (cycles + 1))


def test_each_fit_pays_for_the_whole_of_the_cycle_that_it_stops_in():
    ledger = None
    for steps in (5, 0, 1, 8, 3):
        ledger = reloaded(trained(ledger, noise_multiplier=2.0, bands=4, steps=steps))
    assert ledger.steps == 17
    assert ledger.epsilon() == pytest.approx(composed([(2.0, 0.2)] * (2 + 1 + 2 + 1)), abs=0.003)


def test_a_resume_within_a_cycle_stays_within_the_budget():
    ledger = planned(budget=Budget(3.0), bands=4)
    train(ledger, 41)
    ledger = trained(reloaded(ledger), bands=4, steps=59)
    assert (ledger.steps, ledger.plan.halts_early) == (97, True)
    assert ledger.epsilon() <= 3


def test_auto_takes_one_band_at_a_small_epsilon_and_more_at_a_large_one():
    chosen = [planned(budget=Budget(epsilon), bands="auto", steps=400).plan.bands for epsilon in (0.05, 8.0)]
    assert chosen[0] == 1
    assert chosen[1] >= 4
    assert planned(budget=Budget(8.0), bands="auto", most_bands=3, steps=400).plan.bands in (2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bands": 21}, "at most 20"),
        ({"bands": 2, "decay": Decay(gamma=0.9)}, "No proof"),
        ({"bands": "auto", "budget": Budget(3.0, phases=[(3.0, 5)])}, "No proof"),
        ({"bands": "auto", "noise_multiplier": 1.0}, "give a number of bands"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(PrivacyError, match=message):
        planned(**{"budget": Budget(3.0)} | changes)


def test_other_bands_are_refused_on_resume():
    with pytest.raises(PrivacyError, match="`bands` at 4"):
        planned(trained(budget=Budget(3.0), bands=4), bands=1)
