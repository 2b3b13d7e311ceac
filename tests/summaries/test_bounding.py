from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.summaries.exact import frame, totals

KEYS = list("abcd")
VALUES = st.one_of(st.integers(0, 200), st.floats(0, 50), st.sampled_from([2**63, 2**64 + 1, 10**40, 1.7e308, 5e-324]))
ROWS = st.lists(st.tuples(st.sampled_from([1, 2, "x"]), st.sampled_from([*KEYS, "undeclared"]), VALUES), max_size=12)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(ROWS, st.sampled_from([1, 7, 100, 2**32]), st.sampled_from([1, 0.1, 3.7]))
def test_each_unit_adds_what_it_would_alone_and_at_most_the_budget(rows, budget, scale):
    def scaled_totals(some):
        columns = dict(zip(("unit", "key", "value"), [[row[place] for row in some] for place in range(3)], strict=True))
        return np.rint(np.array(totals(columns, KEYS, budget=budget, scale=scale)) * scale)

    together = scaled_totals(rows)
    for unit in {row[0] for row in rows}:
        own = [row for row in rows if row[0] == unit]
        added = together - scaled_totals([row for row in rows if row[0] != unit])
        assert added.tolist() == scaled_totals(own).tolist()
        assert added.min() >= 0
        assert added.sum() <= budget
        wanted = [sum(min(Fraction(v) * Fraction(scale), budget) for _, k, v in own if k == key) for key in KEYS]
        shares = [float(amount * budget / max(budget, sum(wanted))) for amount in wanted]
        assert added == pytest.approx(shares, abs=1.001)


@pytest.mark.parametrize("value", [1, 0.3, 65_536, 1e308])
def test_a_unit_with_a_million_rows_moves_the_totals_by_the_budget(value):
    others = [(unit, unit % 1000, 30_000.5) for unit in range(3000)]
    whale = pd.DataFrame({"unit": -1, "key": np.arange(10**6) % 1000, "value": value})
    moved = np.subtract(totals(pd.concat([frame(others), whale]), range(1000)), totals(others, range(1000)))
    assert moved.sum() == 65_536
    assert set(moved) == {65, 66}


def test_totals_stay_exact_when_the_running_sum_wraps_around():
    rows = [(unit, key, 2**32) for unit in range(100) for key in "ab"]
    assert totals(rows, ["a", "b"], budget=2**32) == [100 * 2**31] * 2


def test_rounding_favours_no_key_and_loses_no_fractions():
    assert totals([(unit, "a", 0.25) for unit in range(10_000)], ["a"]) == pytest.approx([2500], abs=200)
    rows = [(unit, key, 1) for unit in range(4000) for key in KEYS]
    assert totals(rows, KEYS, budget=1) == pytest.approx([1000] * 4, abs=130)


def test_undeclared_keys_take_none_of_the_budget():
    assert totals([(1, "other", 100), (1, "a", 60)], ["a", "b"], budget=100) == [60, 0]


def test_measures_share_one_budget_and_are_scaled_back():
    rows = [(1, "a", 19.99), (2, "a", 5), (3, "b", 30), (3, "b", 30)]
    found = totals(rows, ["a", "b"], budget=4000, measures={"count": 1000, "value": 100})
    assert found == [2, 24.99, 1, 30]
