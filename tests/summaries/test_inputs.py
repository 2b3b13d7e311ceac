import datetime
import decimal
import gzip
import traceback
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp import DatasetLedger, PrivacyError, summary_report
from lightning_dp.summaries import table_input
from lightning_dp.tables import columns, delimited
from tests.summaries.exact import frame, totals

LARGEST = 2**128 - 1


def saved(text, name="rows.csv"):
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize(
    "units",
    [
        ["7", "7.0", "007", " 7", "+7"],
        [7, 7.0, "7", decimal.Decimal("7.00"), np.float32(7)],
        ["-7", -7.0, "-07.0"],
        ["Zoë", "Zoe\u0308", "\xa0Zoë"],
        pd.Categorical(["7", "07"]),
        ["1024", "1,024", "１０２４"],
        ["ann", "\ufeffann", "ann\u200b"],
    ],
)
def test_spellings_of_one_unit_share_one_budget(units):
    assert totals({"unit": units, "key": ["a"] * len(units), "value": [9] * len(units)}, ["a"], budget=10) == [10]


def test_ids_that_differ_only_in_letter_case_are_not_guessed_to_be_one_person_or_two():
    rows = [("Bob", "a", 1), ("ann@x.org", "a", 9), ("Bob", "a", 1), ("Ann@x.org", "a", 9)]
    with pytest.raises(PrivacyError, match="row 4: `unit` differs from row 2 only in letter case"):
        totals(rows, ["a"], budget=10)
    assert [totals(rows, ["a"], budget=10, unit_case=case) for case in ("ignore", "keep")] == [[12], [20]]
    assert totals(rows[:3], ["a"], budget=10) == [11]


def test_a_row_that_changes_the_column_types_changes_no_other_unit():
    rows = [(unit, unit % 50, 0.5) for unit in range(200)]
    alone = totals(rows, range(50))
    for odd in [(0.5, 0.5, 1), ("x", "y", "1"), (True, True, 1), (LARGEST, LARGEST, LARGEST)]:
        assert totals([odd, *rows], range(50)) == alone
    frame(rows).to_csv("rows.csv")
    assert totals("rows.csv", range(50)) == alone


def test_keys_match_as_written_and_then_as_numbers():
    rows = [(unit, key, 2**unit) for unit, key in enumerate(["7", "007", "12.0", " 0x0C", "NA", "1.10", "1.1", "A"])]
    assert totals(rows, [7, "007", 12, "NA", "1.10", "a"]) == [1, 2, 12, 16, 32, 128]


@pytest.mark.parametrize(
    ("key", "declared"),
    [
        ("St.  Mary’s – East", "St. Mary's - East"),
        ("\u200bnorth", "north"),
        (b"north", "north"),
        ("1,000", 1000),
        ("2024/5/1", "2024-05-01"),
        ("2024-05-01T00:00:00Z", "2024-05-01"),
        ("5/1/2024", "05/01/2024"),
        ("9:00:00", "09:00"),
        ("2024/5", "2024-05"),
    ],
)
def test_a_key_that_was_saved_another_way_keeps_its_rows(key, declared):
    assert totals([(1, key, 3)], [declared, 1]) == [3, 0]


@pytest.mark.parametrize(
    ("keys", "declared"), [(pd.PeriodIndex(["2024-05"], freq="M"), "2024-05"), (pd.cut([5], [0, 10]), "(0, 10]")]
)
def test_months_and_bins_are_keys(keys, declared):
    rows = pd.DataFrame({"unit": [1], "key": keys, "value": [3]})
    assert totals(rows, [declared]) == totals(rows, keys) == [3]


def test_128_bit_keys_keep_every_digit():
    keys = saved(f"key\n{LARGEST}\n{LARGEST - 1}\n", "keys.csv")
    rows = [(1, LARGEST, 1), (2, hex(LARGEST), 2), (3, LARGEST.to_bytes(16), 4), (4, LARGEST - 2, 8)]
    assert totals(rows, keys) == [7, 0]
    assert summary_report(frame(rows), keys, 1).to_dict()["buckets"][1]["bucket"] == str(LARGEST - 1)


@pytest.mark.parametrize(
    ("key", "declared"),
    [
        (datetime.date(2024, 5, 1), "2024-05-01"),
        (pd.Timestamp("2024-05-01"), "2024-05-01"),
        (True, "TRUE"),
        (2.5, "2.5"),
        (uuid.UUID(int=10), "00000000-0000-0000-0000-00000000000A"),
    ],
)
def test_typed_keys_in_parquet_match_their_text(key, declared):
    pq.write_table(
        pa.table({"Unit": [b"\xff"], "Key": [key], "Value": [decimal.Decimal("3.0")], "x": [[]]}), "t.parquet"
    )
    assert totals("t.parquet", [declared]) == [3]


@pytest.mark.parametrize(
    "text",
    [
        "unit,key,value\n1,a,1.5\n1,a,1.5\n2,b,1000\n",
        '\ufeffReport\r\n\r\nValue;KEY;Unit;\r\n1,5;a;1;\r\n;;;\r\n"1,50"; a ;01;\r\n1.000,00;b;2;',
        '"unit"\t"key"\t"value"\r"1"\t"a"\t$1.5\r\r1\t"a"\t15e-1\r2\tb\t1,000.0',
        'unit,key,value,note\n1,a,3,"two,\nlines"\n2,b,1000\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text):
    Path("rows.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert totals(saved(text), ["a", "b"]) == totals("rows.csv.gz", ["a", "b"]) == [3, 1000]


@pytest.mark.parametrize("text", ['key\n"a, b"\nc;d\n', 'Keys\n\nKEY;\na, b;\n\n"c;d";\n', "n|key\n1|a, b\n2|c;d"])
def test_a_list_of_keys_may_hold_separators(text):
    assert totals([(1, "a, b", 1), (2, "c;d", 2)], saved(text)) == [1, 2]


CELLS = st.sampled_from(
    [
        "",
        " ",
        "a",
        " 7 ",
        '"a"',
        ' " a"',
        '""',
        '"a,b"',
        '"a""b"',
        '"a" ',
        '"\n"',
        'a"',
        '"',
        "\xa0é\x1c",
        "\x00",
        "\ufeffa",
    ]
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(CELLS, CELLS).map(",".join) | st.just(""), max_size=3), st.sampled_from(["\n", "\r\n", "\r"]))
def test_the_fast_reader_agrees_with_the_row_reader(lines, ending):
    path = Path(saved(ending.join(["title", "", "x,y", *lines])))
    table = delimited.open_delimited(path, [["x", "y"]], 1000)
    if (fast := columns._read_at_once(path, table, 1000)) is not None:
        cells = zip(*(column.to_pylist() for column in fast[0]), strict=True)
        assert list(zip(fast[1], map(list, cells), strict=True)) == list(table.rows)


def test_an_empty_table_is_reported_like_any_other():
    frame([]).to_parquet("rows.parquet")
    for source in (frame([]), saved("unit,key,value"), saved("unit,key,value\n", "b.csv"), "rows.parquet"):
        assert totals(source, ["a"]) == [0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("secret", "a", -4321), "`value` is negative"),
        (("secret", "a", None), "`value` is missing"),
        (("secret", "a", "secret"), "`value` is missing, or is not a number"),
        (("secret", "a", "1e999"), "`value` is infinite"),
        (("secret", "a", "4,321"), "`value` has a mark that may be"),
        (("secret", None, 4321), "`key` is missing"),
        ((None, "a", 4321), "`unit` is missing"),
        (("NULL", "a", 4321), "`unit` is missing"),
        (("#REF!", "a", 4321), "`unit` is missing"),
        ((4.321e17, "a", 1), "`unit` is .*(lost digits|rounded)"),
    ],
)
def test_a_bad_row_is_named_but_not_quoted_and_costs_nothing(row, message):
    ledger = DatasetLedger.create("ledger.json", 1)
    rows = frame([(1, "a", 1), row])
    rows.to_csv("rows.csv", index=False)
    for source, place in ((rows, "row 2"), ("rows.csv", "line 3")):
        with pytest.raises(PrivacyError, match=f"{place}: {message}") as refusal:
            summary_report(source, ["a"], 1, ledger=ledger)
        assert not any(part in str(refusal.value) for part in ("secret", "321"))
    assert ledger.entries == []


def test_the_decimal_mark_can_be_given():
    rows = saved("unit;key;value\n1;a;1,250\n2;b;1.500\n")
    assert totals(rows, ["a", "b"], scale=4, decimal=",") == [1.25, 1500]
    assert totals(rows, ["a", "b"], scale=4, decimal=".") == [1250, 1.5]
    with pytest.raises(PrivacyError, match="line 2: `value` has a mark"):
        totals(saved("unit;key;value\n2;b;1.500\n"), ["b"])


def test_a_file_with_no_header_is_not_quoted():
    with pytest.raises(PrivacyError, match=r"no header with the columns \(unit, key, value\)") as refusal:
        summary_report(saved("alice,a,1\n"), ["a"], 1)
    assert "alice" not in "".join(traceback.format_exception(refusal.type, refusal.value, None))


def test_a_file_past_the_limit_is_refused_unread():
    with Path("huge.csv").open("wb") as file:
        file.truncate(table_input.MAX_BYTES + 1)
    with pytest.raises(PrivacyError, match="the limit for a table is 2,000 MB"):
        summary_report("huge.csv", ["a"], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["a", "b", " a"]}, "row 3: `keys` repeats row 1"),
        ({"keys": ["a", None]}, "row 2: `keys` is missing"),
        ({"keys": []}, "between 1 and"),
        ({"keys": range(10**12)}, "between 1 and"),
        ({"keys": frame([(1, "a", 1)])}, "it is the data"),
        ({"keys": frame([(1, "a", 1)])[["key", "value"]]}, "`value` column, so it is the data"),
        ({"data": [(1, "a", 1)]}, "must be a DataFrame"),
        ({"epsilon": float("inf")}, "`epsilon`"),
        ({"budget": 2**32 + 1}, "`budget` must be at most"),
        ({"delta": 1e-6}, "Laplace noise has δ = 0"),
        ({"mechanism": "gaussian", "delta": 0}, "`delta`"),
        ({"measures": {"price": 1}}, "unit, key, price"),
        ({"measures": {"Unit": 1}}, "a column of their own"),
        ({"measures": {"value": -1}}, "the scale of value"),
        ({"measures": {"value": 1}, "scale": 2}, "not both"),
    ],
)
def test_unusable_arguments_are_refused(options, message):
    with pytest.raises(PrivacyError, match=message):
        summary_report(**{"data": frame([(1, "a", 1)]), "keys": ["a"], "epsilon": 1} | options)
