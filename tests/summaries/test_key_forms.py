import math

import pandas as pd
import pytest

from lightning_dp import DatasetLedger, PrivacyError, summary_report
from tests.summaries.exact import frame, totals

REWRITTEN = [
    *[(key, "2024-05-01") for key in ("5/1/2024", "01.05.24", "2024-05-01 13:00", "45413.5")],
    ("May-24", "2024-05"),
    ("2024-05-01", "2024-05"),
    ("10-Jan", "1-10"),
    ("2-Sep", "SEPT2"),
    ("0.375", "09:00"),
    ("9:00 AM", "09:00"),
    ("1.50", "1.5"),
    ("1,5", "1.5"),
    ("0.07", "7%"),
    ("$5", "5"),
    (True, 1),
    ("north_east", "North East"),
]
CLEAR_DAYS = ["45413", "20240501", "01-May-24", "1 May 2024", "May 1, 2024"]


def rows(key, units):
    return [(unit, key, 1) for unit in range(units)]


def is_refused(data, keys, epsilon):
    try:
        summary_report(data, keys, epsilon)
    except PrivacyError:
        return True
    return False


@pytest.mark.parametrize(
    ("key", "declared"),
    [
        *[(key, [declared]) for key, declared in REWRITTEN],
        *[(declared, [key]) for key, declared in REWRITTEN if key != "2-Sep"],
        *[("2024-05-01", [key]) for key in CLEAR_DAYS],
        ("07", [7, "007"]),
        ("4.321E+17", ["a"]),
    ],
)
def test_a_column_in_another_form_is_refused_but_one_unit_cannot_cause_that(key, declared):
    ledger = DatasetLedger.create("ledger.json", 1)
    with pytest.raises(PrivacyError, match="many units have a `key` in another form") as refusal:
        summary_report(frame(rows(key, 100)), declared, 1, ledger=ledger)
    assert "row" not in str(refusal.value)
    assert ledger.entries == []
    assert totals([*rows(declared[0], 5), *[("odd", key, 1)] * 100], declared)[0] == 5


@pytest.mark.parametrize(
    ("key", "declared"),
    [
        ("2023-12-31", "2024-05-01"),
        ("45414", "2024-05-01"),
        ("south", "north"),
        ("21-30", "1-10"),
        ("101-200", "1-10"),
        ("0", "1-10"),
        ("A-", "A+"),
        ("-5", "5"),
        ("other", "2024-05-01"),
        (2**100 + 1, 2**100),
    ],
)
def test_other_keys_are_dropped_however_many_units_have_them(key, declared):
    assert totals(rows(key, 100), [declared]) == [0]


@pytest.mark.parametrize("key", CLEAR_DAYS)
def test_a_day_that_can_be_read_in_one_way_only_is_matched(key):
    assert totals(rows(key, 3), ["2024-01-05", "2024-05-01"]) == [0, 3]


def test_a_unit_enters_the_check_or_the_totals_and_never_both():
    assert totals([(1, "1.5", 1), (1, "1.50", 1), (2, "1.5", 2)], ["1.5"]) == [2]


def test_at_the_threshold_one_more_unit_changes_the_chance_of_a_refusal_by_a_factor_of_e():
    runs = 150
    for units, chance in ((20, 1 / (1 + math.e)), (21, math.e / (1 + math.e))):
        data = frame(rows("1.50", units))
        share = sum(is_refused(data, ["1.5"], 1e6) for _ in range(runs)) / runs
        assert share == pytest.approx(chance, abs=0.22)  # six standard deviations


def test_a_table_of_keys_may_have_columns_of_its_own_but_may_not_be_cut_from_the_data():
    data = frame([(1, "a", 3)]).assign(day="Monday")
    assert totals(data, pd.DataFrame({"key": ["a"], "label": ["first"]})) == [3]
    data[["day", "key"]].to_parquet("keys.parquet")
    with pytest.raises(PrivacyError, match="`day` column, so it is the data"):
        totals(data, "keys.parquet")
