import numpy as np
import pandas as pd
import pytest

from lightning_dp import DatasetLedger, PrivacyError, private_average, private_count, private_sum, summary_report
from lightning_dp.summaries import discrete_noise
from tests.summaries.exact import NO_NOISE

UNITS = ["7", "007", 7.0, "b"]


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        ([0, "a", None], 2),
        (pd.DataFrame({"a": [False] * 4}), 4),
        (pd.Series([70, 30, 80]) > 60, 2),
        ([True, False, None], 1),
        (pd.Series([70, 30, None], dtype="Int64") > 60, 1),
        (np.array([1.0, np.nan]), 1),
        ([np.array(True), np.array(False)], 1),
        (np.zeros(5), 5),
        ([], 0),
    ],
)
def test_a_count_takes_rows_or_a_mask(rows, count):
    assert private_count(rows, NO_NOISE).value == count


def test_each_unit_is_bounded_as_a_whole():
    assert private_count(range(4), NO_NOISE, units=UNITS, max_rows_per_unit=2).value == 3
    assert private_sum([4, 5, 6, -9], (-2, 10), NO_NOISE).value == 13
    assert private_sum([4, 5, 6, -9], (-2, 10), NO_NOISE, units=UNITS).value == 8
    assert private_sum([1e308, 1e308, -1e308, 0.125], (0, 10), NO_NOISE, units=UNITS).value == 10.125
    assert private_average([4, 5, 6, -9], (-2, 10), NO_NOISE, units=UNITS).value == pytest.approx(1.5)


def test_noise_follows_the_most_that_a_unit_can_add():
    assert private_sum([], (-30, 10), 2).noise_std == pytest.approx(30 / 2 * 2**0.5)
    assert private_sum([], (90, 100), 2).noise_std == pytest.approx(100 / 2 * 2**0.5)
    assert private_count([], 0.1, units=[], max_rows_per_unit=5).noise_std == pytest.approx(50 * 2**0.5, rel=1e-4)


@pytest.mark.parametrize("mechanism", ["laplace", "gaussian"])
@pytest.mark.parametrize(
    ("release", "truth"),
    [
        (lambda **options: private_count(range(900), 0.2, **options), 900),
        (lambda **options: private_sum(np.full(900, 3.0), (0, 10), 1, **options), 2700),
        (lambda **options: private_average(np.full(900, 3.0), (0, 10), 1, **options), 3),
    ],
    ids=["count", "sum", "average"],
)
def test_errors_have_the_stated_spread_and_intervals_cover(release, truth, mechanism):
    estimates = pd.DataFrame(release(mechanism=mechanism).to_dict() for _ in range(400))
    assert np.sqrt(((estimates.value - truth) ** 2).mean()) == pytest.approx(estimates.noise_std.mean(), rel=0.32)
    assert ((estimates.low <= truth) & (truth <= estimates.high)).mean() > 0.885


def test_an_average_of_nothing_is_a_number_within_the_bounds():
    for _ in range(20):
        estimate = private_average([], (2, 5), 1)
        assert 2 <= estimate.low <= float(estimate) <= estimate.high <= 5


def test_a_ledger_does_not_add_epsilon_for_each_row_to_epsilon_for_each_person():
    people, rows = (DatasetLedger.create(name, 9) for name in ("people.json", "rows.json"))
    table = {"unit": [1], "key": ["a"], "value": [1]}
    summary_report(table, ["a"], 1, ledger=people)
    private_sum([1], (0, 1), 1, units=["ann"], ledger=people)
    private_count([1], 1, ledger=rows)
    with pytest.raises(PrivacyError, match="for each person, and this release for each row"):
        private_average([1], (0, 1), 1, ledger=people)
    with pytest.raises(PrivacyError, match="for each row, and this release for each person"):
        summary_report(table, ["a"], 1, ledger=rows)
    assert (people.spent.epsilon, rows.spent.epsilon) == (2, 1)


def test_the_ledger_is_charged_before_the_noise_is_drawn(monkeypatch):
    ledger = DatasetLedger.create("ledger.json", 3)
    private_count([1], 1, ledger="ledger.json")
    private_sum([1], (0, 1), 1, mechanism="gaussian", delta=1e-7, ledger=ledger)
    monkeypatch.setattr(discrete_noise.mod.Measurement, "__call__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        private_average([1], (0, 1), 1, ledger=ledger)
    assert ledger.spent == (3, 1e-7)
    with pytest.raises(PrivacyError, match="ledger"):
        private_count([1], 0.1, ledger=ledger)


@pytest.mark.parametrize(
    ("release", "message"),
    [
        (lambda: private_sum([1, np.nan], (0, 1), 1), "row 2: `values` is missing"),
        (lambda: private_sum([1], (1, 1), 1), r"bounds\[1\]"),
        (lambda: private_sum([1], 5, 1), r"must be \(low, high\)"),
        (lambda: private_sum(np.ones((2, 2)), (0, 1), 1), "one column"),
        (lambda: private_average([1], (0, 1), 1, units=[1, 2]), "one id for each row"),
        (lambda: private_count([1, 2], 1, units=["ann", "Ann"]), "only in letter case"),
        (lambda: private_count(15, 1), "the rows or a mask"),
        (lambda: private_count([1], 1, max_rows_per_unit=2), "needs `units`"),
    ],
)
def test_unusable_input_is_refused(release, message):
    with pytest.raises(PrivacyError, match=message):
        release()
