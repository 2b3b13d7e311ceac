import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp import Phase, PrivacyBudget, PrivacyError
from lightning_dp.accounting import Budget, Decay, Ledger, Request
from tests.accounting.helpers import book_mean, composed, planned, reloaded, train, trained

TWO_PHASES = Budget(3.0, phases=[Phase(2.0, 4), Phase(1.0, 2)])


@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(
    st.lists(st.tuples(st.floats(0.2, 3), st.integers(1, 4)), min_size=1, max_size=3),
    st.sampled_from([None, Decay(gamma=0.9), Decay(final_ratio=0.6, interval="step")]),
)
def test_each_boundary_is_reached_to_one_percent_and_never_passed(phases, decay):
    ledger, target = planned(budget=PrivacyBudget(phases=phases).budget, decay=decay, steps=None), 0.0
    for epsilon, epochs in phases:
        target += epsilon
        train(ledger, 20 * epochs)
        assert 0.99 * target <= reloaded(ledger).epsilon() <= target * (1 + 1e-12)
    with pytest.raises(PrivacyError, match="overspend"):
        ledger.book_step()


@pytest.mark.parametrize("decay", [None, Decay(gamma=0.9, warmup_epochs=1)])
def test_the_sigmas_that_were_used_cost_what_is_reported(decay):
    ledger = Ledger()
    mean = book_mean(ledger, 0.05, TWO_PHASES)
    sigmas = train(planned(ledger, budget=TWO_PHASES, decay=decay, steps=120))
    assert sigmas[80] != sigmas[79]
    exact = composed([(mean, 1.0)] + [(sigma, 0.05) for sigma in sigmas])
    assert exact - 0.001 <= ledger.epsilon() <= exact + 0.01


def test_a_fit_that_ends_inside_a_phase_is_resumed_on_the_same_schedule():
    whole, first = planned(budget=TWO_PHASES, steps=120), planned(budget=TWO_PHASES, steps=50)
    sigmas = train(first)
    sigmas += train(planned(reloaded(first), budget=TWO_PHASES, steps=1000))
    assert sigmas == train(whole)


def test_other_phases_are_refused_on_resume():
    with pytest.raises(PrivacyError, match="the phases"):
        planned(trained(budget=TWO_PHASES, steps=50), budget=Budget(3.0, phases=[(1.0, 4), (2.0, 2)]))


def test_phases_leave_the_reserve():
    budget = PrivacyBudget(phases=[(1.0, 1), {"epsilon": 1.0, "epochs": 1}], reserve=0.5).budget
    assert budget.epsilon == 4
    assert 1.98 < trained(budget=budget).epsilon() <= 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Budget(2.5, phases=TWO_PHASES.phases), "add up to ε = 3"),
        (lambda: Budget(3.0, reserve=0.1, phases=TWO_PHASES.phases), "reserve"),
        (lambda: Budget(3.0, phases=[2.0, 1.0]), "must be a list such as"),
        (lambda: Budget(3.0, phases=[{"eps": 1, "epochs": 1}]), "must be a list such as"),
        (lambda: Phase(1.0, 0), "`epochs`"),
        (lambda: PrivacyBudget(), "needs the `epsilon`"),
        (lambda: planned(budget=TWO_PHASES, noise_multiplier=1.0), "Leave `noise_multiplier` out"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(PrivacyError, match=message):
        make()


@pytest.mark.parametrize("sigma", [None, 1.2])
def test_repeated_releases_are_part_of_the_budget(sigma):
    ledger = planned(budget=Budget(3.0), noise_multiplier=sigma, steps=400, requests=[Request("loss", 0.2, 2)])
    sigmas, (series,) = train(ledger), ledger.plan.series
    exact = composed([(series.sigma, 1.0)] * (len(sigmas) // 40) + [(sigma, 0.05) for sigma in sigmas])
    assert exact - 0.001 <= reloaded(ledger).epsilon() <= min(3.0, exact + 0.01)
    assert ledger.report().metric_releases == len(sigmas) // 40 > 0


def test_a_release_cannot_be_added_on_resume():
    with pytest.raises(PrivacyError, match="`loss` is new"):
        planned(trained(budget=Budget(3.0)), requests=[Request("loss", 0.2)])


def test_phases_can_be_left_out_only_once_they_are_over():
    with pytest.raises(PrivacyError, match="the phases"):
        planned(trained(budget=TWO_PHASES, steps=119), budget=Budget(4.0))
    assert 3 < trained(trained(budget=TWO_PHASES, steps=120), budget=Budget(4.0), steps=20).epsilon() <= 4
