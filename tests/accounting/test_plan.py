import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp.accounting import ACCOUNTANTS, Budget, Decay, Ledger, Schedule
from lightning_dp.errors import PrivacyError
from tests.accounting.helpers import book_mean, planned, reloaded, train, trained

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
decays = st.none() | st.builds(
    Decay, final_ratio=st.floats(0.05, 1), interval=st.sampled_from(["epoch", "step"]), warmup_epochs=st.integers(0, 2)
)


def test_sigma_is_geometric_after_the_warm_up():
    sigmas = train(planned(noise_multiplier=2.0, decay=Decay(gamma=0.5, warmup_epochs=1)))
    assert sigmas == [sigma for sigma in (2, 2, 1, 0.5, 0.25) for _ in range(20)]
    sigmas = train(planned(noise_multiplier=2.0, decay=Decay(gamma=0.99, interval="step")))
    assert sigmas == [2 * 0.99**step for step in range(100)]


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_a_final_ratio_is_reached_and_then_held(interval):
    decay = Decay(final_ratio=0.5, interval=interval, warmup_epochs=1)
    ledger = planned(noise_multiplier=2.0, decay=decay)
    assert train(ledger)[-1] == pytest.approx(1)
    assert train(planned(ledger, decay=decay, steps=None), 50) == pytest.approx([1] * 50)


@quick
@given(decay=decays, planned_steps=st.integers(0, 5000), steps=st.integers(0, 10**4))
def test_levels_cover_every_step_once(decay, planned_steps, steps):
    levels = Schedule(1.0, decay, 7, planned_steps).spans(steps, 0.002)
    assert [step for level in levels for step in level] == list(range(steps))
    assert len(levels) < 700


@quick
@given(
    epsilon=st.floats(math.log(0.05), math.log(1000)).map(math.exp),
    batch_size=st.integers(1, 1200),
    steps=st.integers(1, 70),
    decay=decays,
    share=st.sampled_from([None, 0.1, 0.8]),
)
def test_calibration_spends_the_budget_and_no_more(epsilon, batch_size, steps, decay, share):
    ledger, budget = Ledger(), Budget(epsilon, reserve=0.1)
    if share:
        book_mean(ledger, share, budget)
    trained(ledger, budget=budget, batch_size=batch_size, steps=steps, decay=decay)
    assert ledger.steps == steps
    assert not ledger.plan.halts_early
    assert 0.995 * budget.spendable <= ledger.epsilon() <= budget.spendable


@pytest.mark.parametrize("accountant", ACCOUNTANTS)
def test_a_calibrated_run_resumes_to_its_last_step(accountant):
    terms = {"budget": Budget(3), "decay": Decay(gamma=0.95), "accountant": accountant}
    whole, part = trained(**terms, steps=60), planned(**terms, steps=60)
    train(part, 33)
    resumed = trained(reloaded(part), **terms, steps=27)
    assert resumed.steps == 60
    assert 0.995 * 3 <= resumed.epsilon() == whole.epsilon() <= 3


@quick
@given(sigma=st.floats(1.2, 3), decay=decays, epsilon=st.floats(1, 4))
def test_halting_takes_the_last_step_that_fits(sigma, decay, epsilon):
    ledger = trained(noise_multiplier=sigma, decay=decay, budget=Budget(epsilon), steps=300)
    assert ledger.epsilon() <= epsilon
    if ledger.plan.halts_early:
        assert ledger.plan.run.spent(ledger.steps + 1).epsilon > epsilon
    with pytest.raises(PrivacyError, match=f"Step {ledger.steps + 1} "):
        ledger.book_step()


def test_a_run_with_no_end_halts_on_its_budget_and_says_so():
    plan = planned(noise_multiplier=1.0, budget=Budget(3), steps=None).plan
    assert plan.halts_early
    assert f"buys {plan.last_step} steps" in plan.describe()
    unlimited = planned(noise_multiplier=1.0, steps=None).plan
    assert (unlimited.last_step, unlimited.halts_early) == (None, False)
    assert "no budget" in unlimited.describe()


@pytest.mark.parametrize("sigma", [0.0, 0.3])
def test_a_budget_that_buys_nothing_names_a_sigma_that_works(sigma):
    with pytest.raises(PrivacyError, match="buys no step") as refusal:
        planned(noise_multiplier=sigma, budget=Budget(1))
    advised = float(str(refusal.value).split("With `noise_multiplier=")[1].split("`")[0])
    assert planned(noise_multiplier=advised, budget=Budget(1)).plan.last_step == 100


@pytest.mark.parametrize("sigma", [None, 0.0, 1.0])
def test_a_fit_of_no_steps_spends_nothing(sigma):
    ledger = trained(noise_multiplier=sigma, budget=Budget(1), steps=0, decay=Decay(final_ratio=0.5))
    assert (ledger.steps, ledger.epsilon(), ledger.plan.halts_early) == (0, 0, False)
    assert "0 steps" in ledger.plan.describe()


def test_the_default_delta_is_below_one_over_n():
    assert planned(noise_multiplier=1.0).plan.delta == 1e-5
    assert planned(budget=Budget(3), units=10**6, batch_size=10**4).plan.delta == (10**6) ** -1.1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: planned(), "no budget to calibrate"),
        (lambda: planned(budget=Budget(1), steps=None), "max_epochs"),
        (lambda: planned(noise_multiplier=1, steps=None, decay=Decay(final_ratio=0.5)), "max_epochs"),
        (lambda: planned(budget=Budget(1), decay=Decay(gamma=1e-9, interval="step")), "more slowly"),
        (lambda: planned(noise_multiplier=math.nan), "noise_multiplier"),
        (lambda: planned(noise_multiplier=1, units=0), "units"),
        (lambda: planned(noise_multiplier=1, accountant="gdp"), "accountant"),
        (lambda: Decay(), "exactly one"),
        (lambda: Decay(gamma=0.9, final_ratio=0.5), "exactly one"),
        (lambda: Decay(gamma=1.1), "gamma"),
        (lambda: Decay(final_ratio=0), "final_ratio"),
        (lambda: Decay(gamma=0.9, interval="batch"), "interval"),
        (lambda: Decay(gamma=0.9, warmup_epochs=-1), "warmup_epochs"),
        (lambda: Budget(math.inf), "epsilon"),
        (lambda: Budget(1, delta=1), "delta"),
        (lambda: Budget(1, delta=1e-30), "rounding"),
        (lambda: Budget(1, reserve=1), "reserve"),
    ],
)
def test_nonsense_is_refused_by_name(attempt, message):
    with pytest.raises(PrivacyError, match=message):
        attempt()
