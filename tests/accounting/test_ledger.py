import copy
import pickle
import subprocess
import sys

import pytest

from lightning_dp.accounting import ACCOUNTANTS, Budget, Decay, Ledger
from lightning_dp.errors import PrivacyError
from tests.accounting.helpers import book_mean, planned, reloaded, train, trained


def test_no_step_is_booked_without_a_plan():
    with pytest.raises(PrivacyError, match="No training has been planned"):
        Ledger().book_step()


def test_a_second_fit_is_accounted_jointly_with_the_first():
    decay = Decay(gamma=0.95)
    twice = trained(trained(noise_multiplier=1.5, decay=decay), decay=decay, steps=150)
    once = trained(noise_multiplier=1.5, decay=decay, steps=250)
    assert twice.steps == 250
    assert twice.epsilon() == pytest.approx(once.epsilon(), rel=2e-3)


def test_a_stored_budget_holds_until_another_is_given():
    ledger = trained(noise_multiplier=1.0, budget=Budget(3))
    halted_at = ledger.steps
    trained(ledger)
    assert (ledger.steps, ledger.plan.halts_early) == (halted_at, True)
    assert "is spent" in ledger.plan.describe()
    assert 3 < trained(ledger, budget=Budget(4)).epsilon() <= 4


def test_a_lowered_budget_stops_training_and_hides_nothing():
    ledger = trained(budget=Budget(3))
    spent = ledger.epsilon()
    trained(ledger, budget=Budget(1))
    assert (ledger.steps, ledger.epsilon()) == (100, spent)


@pytest.mark.parametrize(
    ("change", "values"),
    [
        ({"units": 999}, "1000.*999"),
        ({"batch_size": 25}, "50/1000.*25/1000"),
        ({"noise_multiplier": 2.0}, r"1\.0.*2\.0"),
        ({"decay": Decay(gamma=0.9)}, r"None.*gamma=0\.9"),
        ({"unit": "patient"}, "row.*patient"),
    ],
)
def test_a_run_cannot_change_its_mechanism(change, values):
    ledger = trained(noise_multiplier=1.0)
    before = ledger.to_dict()
    with pytest.raises(PrivacyError, match=values):
        planned(ledger, **change)
    assert ledger.to_dict() == before


@pytest.mark.parametrize("accountant", ACCOUNTANTS)
def test_shares_of_means_add_up_to_the_budget(accountant):
    ledger, budget = Ledger(), Budget(2, reserve=0.5)
    sigmas = [book_mean(ledger, share, budget, accountant) for share in (0.1, 0.4, 0.5)]
    assert sigmas[0] == pytest.approx(2 * sigmas[1])
    assert 0.9999 < ledger.epsilon() <= 1
    with pytest.raises(PrivacyError, match="over the budget"):
        book_mean(ledger, 0.001, None, accountant)
    assert [mean.sigma for mean in ledger.means] == sigmas


def test_a_mean_without_a_budget_scales_the_noise_multiplier():
    terms = {"share": 0.25, "units": 1000, "budget": None, "accountant": "pld"}
    assert Ledger().mean_noise_multiplier(noise_multiplier=1.5, **terms) == 3
    with pytest.raises(PrivacyError, match="PrivacyBudget"):
        Ledger().mean_noise_multiplier(noise_multiplier=None, **terms)


def test_a_mean_voids_the_plan_made_before_it():
    ledger = planned(budget=Budget(3))
    sigma = ledger.plan.schedule.sigma(0)
    book_mean(ledger, 0.2, Budget(3))
    with pytest.raises(PrivacyError, match="not planned"):
        ledger.book_step()
    assert trained(ledger, budget=Budget(3)).plan.schedule.sigma(0) > sigma
    assert ledger.epsilon() <= 3


def test_an_older_checkpoint_does_not_rewind_the_ledger():
    ledger = planned(budget=Budget(3))
    train(ledger, 10)
    older = reloaded(ledger)
    train(ledger, 10)
    ledger.absorb(older)
    older.absorb(reloaded(ledger))
    assert ledger.steps == older.steps == 20


def test_a_new_ledger_adopts_a_checkpoint_and_keeps_its_own_means():
    saved, ledger = Ledger(caveats={"raw_metrics"}), Ledger(caveats={"unsafe_seed"})
    book_mean(saved, 0.1, Budget(3))
    train(planned(saved, budget=Budget(3)), 10)
    book_mean(ledger, 0.1, Budget(3))
    ledger.absorb(saved)
    ledger.absorb(saved)
    assert (ledger.run_id, ledger.steps, len(ledger.means)) == (saved.run_id, 10, 2)
    assert ledger.caveats == {"raw_metrics", "unsafe_seed"}
    assert ledger.epsilon() > saved.epsilon()
    with pytest.raises(PrivacyError):
        ledger.book_step()
    assert trained(ledger, steps=90).plan.halts_early


def test_two_runs_cannot_share_a_ledger():
    with pytest.raises(PrivacyError, match="different run"):
        trained(noise_multiplier=1.0).absorb(trained(noise_multiplier=1.0))


def busy_ledger():
    ledger = Ledger(caveats={"raw_metrics"})
    book_mean(ledger, 0.1, Budget(3))
    train(planned(ledger, budget=Budget(3), decay=Decay(final_ratio=0.7, interval="step"), steps=40), 25)
    return ledger


@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy, lambda ledger: pickle.loads(pickle.dumps(ledger))])
def test_a_copy_is_the_same_ledger(duplicate):
    for ledger in (Ledger(), busy_ledger()):
        assert duplicate(ledger) == ledger


def test_a_new_process_gets_the_same_epsilon_to_the_bit_and_never_imports_torch():
    ledger = busy_ledger()
    script = f"""
import sys
from lightning_dp.accounting import Ledger
assert "dp_accounting" not in sys.modules
print(repr(Ledger.from_dict({ledger.to_dict()!r}).epsilon()))
assert "torch" not in sys.modules
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) == ledger.epsilon()


def test_every_missing_or_mangled_field_is_refused():
    def fields(node):
        for key in list(node) if isinstance(node, dict) else ():
            yield node, key
            for child in node[key] if isinstance(node[key], list) else [node[key]]:
                yield from fields(child)

    state = busy_ledger().to_dict()
    for node, key in fields(state):
        value = node.pop(key)
        with pytest.raises(PrivacyError, match="damaged"):
            Ledger.from_dict(state)
        node[key] = -1
        with pytest.raises(PrivacyError, match="damaged"):
            Ledger.from_dict(state)
        node[key] = value
    for damaged in (None, [], state | {"plan": None}, state | {"steps": 41}):
        with pytest.raises(PrivacyError, match="damaged"):
            Ledger.from_dict(damaged)


def test_a_newer_format_is_refused():
    with pytest.raises(PrivacyError, match="Upgrade"):
        Ledger.from_dict(Ledger().to_dict() | {"version": 4})
