import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.tabular import TabularData, files
from lightning_dp.recipes.tabular.cells import read_cells
from lightning_dp.recipes.tabular.labels import Target
from lightning_dp.recipes.tabular.metrics import TableMetrics
from lightning_dp.recipes.tabular.program import read_tensors
from lightning_dp.recipes.tabular.records import Schema

CLEAN = "customer_id,amount,shop,is_fraud\n7,1234.5,Fuel,0\n7,,café,1\n8,-0.25,,0\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="table.csv", **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return TabularData(str(path), **{"test_fraction": 0, "task": "binary", **options})

    return load


def cells(*texts, decimal=None, order=None):
    return read_cells(files.Table.of("table", pa.table({"x": texts})), "x", decimal, True, order)


def assert_same(data, other):
    assert data.schema == other.schema
    np.testing.assert_equal(vars(data.records["training"]), vars(other.records["training"]))
    np.testing.assert_equal(data.labels.encode(Target("binary")), other.labels.encode(Target("binary")))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffCustomer ID;Amount;Shop;isFraud\r\n7;1.234,50;FUEL;no\r\n7;N/A;Café;yes\r\n8;-0,25;;no\r\n",
        'Fraud,,,\n\nshop,is_fraud,amount,customer_id\nfuel,False,"$1,234.50",7.0\n,,,\ncafé,True,,7\nNULL,0.0,(0.25),8',
        ",id,customer_id,amount,shop,is_fraud\n0,a,7,１２３４.５,Fuel,0\n1,b,7,,café,1\n2,c,8,0.25-,,0\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(load, content):
    assert_same(load(content), load(CLEAN))


def test_gzip_parquet_and_a_folder_read_as_the_csv_does(load, tmp_path):
    clean = load(CLEAN)
    assert_same(TabularData(str(tmp_path), test_fraction=0), clean)
    assert_same(load(gzip.compress(CLEAN.encode()), "table.csv.gz"), clean)
    assert_same(load(pd.read_csv(tmp_path / "table.csv").to_parquet(), "table.parquet"), clean)
    with pytest.raises(RecipeError, match="must hold one CSV or Parquet file"):
        TabularData(str(tmp_path))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,outcome\n1,legit\n2,fraud\n", {}, "give `--data.label COLUMN`"),
        ("2.5,fraud\n1.5,legit\n", {}, "looks like a row"),
        ("ann,east,y\nbob,east,n\n", {}, "looks like a row"),
        ("a,label\n1,0\na,label\n2,1\n", {}, "line 3: the header comes again"),
        ("user,a,label\n7,1,0\n8,2,1\nTotal,3,1\n", {}, "line 4: the row is a total"),
        ("a,label,class\n1,0,0\n", {}, "Any of `label`, `class` may be the label"),
        ("a,label\n1,0\n2,\n", {}, "line 3: `label` is empty"),
        ("a,label\n1,0\n2,2\n", {}, "line 3: `label` is not 0 or 1.*--data.positive"),
        ("a,label\n1,good\n", {"positive": "bad"}, "`data.positive` is 'bad'"),
        ("a,label\n1,good\n", {"classes": ["good", "bad"]}, "disagree"),
        ("a,label\n1,fair\n", {"task": None, "classes": ["good", "bad"]}, "line 2: .*classes: good, bad"),
        ("a,label\n1,good\n", {"task": None, "classes": ["good", "Good"]}, "`data.classes` must be"),
        ("a,label\n1,2.5\n1,high\n", {"task": "number"}, "line 3: `label` is not a number"),
        ("user,a,label\n,1,0\n", {}, "line 2: `user` is missing.*--data.unit row"),
        ("a,label\n1,0\n", {"unit": "owner"}, "`data.unit` names `owner`"),
        ("a,label\n1,0\nl2,0\n", {"numeric": ["a"]}, "line 3: `a` is text"),
        ("a;label\n1,234;0\n", {}, "line 2: .*--data.decimal"),
        ("a;label\n0,5;0\n1.234;0\n", {}, "line 3: .*--data.decimal"),
        ("a,A,label\n1,2,0\n", {}, "columns named `a` and `A`"),
        ("id,label\n1,0\n", {}, "no column to learn from"),
        ("a,label\n", {}, "has no rows"),
        ("a,label\ncafé,0\n".encode("cp1252"), {}, "not UTF-8"),
        ("a,label\n1,0\n", {"name": "table.parquet"}, "as Parquet"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {"name": "table.csv.gz"}, "Cannot read"),
    ],
)
def test_an_unusable_table_is_refused_with_its_cause(load, content, options, message):
    with pytest.raises(RecipeError, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("ann,zqx,3\n", {}),
        ("zqx,2.5,y\nbob,1.5,n\n", {}),
        ("a,label\n1,zqx\n", {}),
        ("a,label\n1,zqx\n", {"task": None, "classes": ["good", "bad"]}),
        ("a,label\nzqx,0\n", {"numeric": ["a"]}),
        ("a,label,split\n1,0,zqx\n", {}),
        ("a;label\n918,273;0\n", {}),
    ],
)
def test_a_refusal_quotes_no_cell(load, content, options):
    with pytest.raises(RecipeError) as refusal:
        load(content, **options)
    assert "zqx" not in str(refusal.value)
    assert "918,273" not in str(refusal.value)


def test_a_class_is_the_same_however_it_is_spelled(load):
    labels = ["Décès", "de\u0301ce\u0300s", "care\xa0 home", "2", "2.000000"]
    data = load("a,label\n" + "".join(f"1,{one}\n" for one in labels), task=None, classes=["décès", "Care home", 2])
    assert data.labels.encode(data.labels.declared).tolist() == [0, 0, 1, 2, 2]


def test_a_category_named_total_is_a_record(load):
    assert len(load("kind,a,label\ntotal,1,0\npartial,2,1\ntotal,3,1\n").records["training"].rows) == 3


def test_the_size_limit_applies_to_unpacked_text(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(RecipeError, match="too large"):
        load(gzip.compress(b"a,label\n" + b"1,0\n" * 1000), "table.csv.gz")


def test_a_mark_that_may_group_thousands_follows_its_column_or_the_option():
    assert cells("1,234", "0,5").numbers[0] == cells("1,234", decimal=",").numbers[0] == 1.234
    assert cells("1,234", "0.5").numbers[0] == cells("1.234", decimal=",").numbers[0] == 1234
    assert cells("1.234").numbers[0] == 1.234


def test_a_timestamp_is_its_hour():
    first, second, third = cells("2024-01-02 15:04:05", "3/19/2023 3:59 PM", "2024-01-02T03:04:05Z").hashes
    assert first == second != third


def test_a_date_is_its_serial_number_however_it_is_written():
    written = [
        "2024-01-31",
        "2024/1/31 00:00",
        "31.01.2024",
        "31/01/2024",
        "1/31/2024",
        "31JAN2024",
        "January 31, 2024",
    ]
    read, typed = cells(*written), cells(pd.Timestamp("2024-01-31"))
    assert {*read.numbers, *typed.numbers} == {45322}
    assert len({*read.hashes, *typed.hashes}) == 1
    assert cells("2024-02-31", "0000-00-00", "12 boxes 2024").is_text.all()


def test_the_order_of_day_and_month_follows_the_column_or_the_option():
    assert cells("01/02/2024", "13/02/2024").numbers[0] == cells("01/02/2024", order="dmy").numbers[0] == 45323
    assert cells("01/02/2024", "02/13/2024").numbers[0] == cells("01/02/2024", order="mdy").numbers[0] == 45293
    for others in ([], ["13/02/2024", "02/13/2024"]):
        with pytest.raises(RecipeError, match=r"row 1: .*--data\.date_order"):
            cells("01/02/2024", *others)


def test_a_schema_from_before_dates_were_read_keeps_them_as_text(load):
    table = load("a,label\n2024-01-31,0\n").labels.table
    assert np.isnan(Schema(["a"], [], [], None).read(table)[0]).all()


@pytest.mark.parametrize(("cell", "warning"), [("1/{}/24", "no century"), ("seen in room {}", "--data.ignore")])
def test_text_that_cannot_be_learned_from_is_pointed_out(load, caplog, cell, warning):
    load("a,label\n" + "".join(f"{cell.format(row)},0\n" for row in range(60)), unit="row")
    assert warning in caplog.text


def test_a_stray_word_changes_no_other_row_and_the_user_is_told(load, caplog):
    before = load("a,label\n1.5,0\n2,1\n").records["training"]
    after = load("a,label\n1.5,0\n2,1\noops,0\n").records["training"]
    np.testing.assert_equal((after.numbers[:2], after.buckets[:2]), (before.numbers, before.buckets))
    assert "line 4: `a` is text" in caplog.text
    assert "--data.numeric" in caplog.text


@pytest.mark.parametrize("owner", ["customer_id", "note"])
def test_a_split_does_not_depend_on_other_rows(load, owner):
    rows = [f"{row % 40},{row},0" for row in range(200)]

    def tested(rows):
        data = load("\n".join([f"{owner},a,label", *rows]), test_fraction=0.3, unit="row" if owner == "note" else None)
        return set(data.records["test"].numbers[:, 0])

    everyone = tested(rows)
    assert tested(rows[:99:-1]) == {row for row in everyone if row >= 100}
    assert (owner == "customer_id") == all((row + 40) % 200 in everyone for row in everyone)


def test_the_person_is_the_unit_unless_rows_are_asked_for(load):
    by_person, by_row = load(CLEAN), load(CLEAN, unit="row")
    assert (by_person.unit, by_person.records["training"].units.tolist()) == ("customer", [0, 0, 1])
    assert (by_row.unit, by_row.records["training"].units.tolist()) == (None, [0, 1, 2])
    assert by_person.schema.features == by_row.schema.features == ["amount", "shop"]


def test_a_customer_whose_id_lost_its_zeros_is_still_one_unit(load):
    data = load("customer_id,amount,is_fraud\n007,1,0\n7,2,1\n07.0,3,0\n70,4,0\n000,5,0\n0,6,0\n")
    assert sorted(np.bincount(data.records["training"].units)) == [1, 2, 3]


@pytest.mark.parametrize("split", ["validation", "test"])
@pytest.mark.parametrize(("customer", "unit", "protected"), [(7, None, True), (8, None, False), (7, "row", False)])
def test_figures_on_a_trained_customer_are_marked_as_not_private(load, split, customer, unit, protected):
    data = load(f"customer_id,amount,is_fraud,split\n7,1,0,training\n{customer},2,1,{split}\n", unit=unit)
    assert data.tests_on_protected_units is protected


@pytest.mark.parametrize(
    ("labels", "selected", "coverage", "target"),
    [
        ("0 1.0", ["0", "1"], 1.0, Target("binary")),
        ("No Yes", ["no"], 0.97, Target("binary")),
        ("-1 0 1", ["0", "1", "-1"], 1.0, Target("classes", ["-1", "0", "1"])),
        ("well ill rare", ["well", "ill"], 0.6, Target("classes", ["well", "ill"])),
        ("0 12.5", ["0"], 0.6, Target("number")),
        ("3.5 12.5", [], 0.0, Target("number")),
    ],
)
def test_the_task_follows_from_the_selected_labels(load, labels, selected, coverage, target):
    data = load("a,label\n" + "".join(f"1,{label}\n" for label in labels.split()), task=None)
    assert data.labels.target_among(selected, lambda: coverage) == target


@pytest.mark.parametrize(("common", "selected"), [("0", ["0"]), ("well", ["well"]), ("well", [])])
def test_a_label_that_the_selection_cannot_settle_is_refused_and_not_quoted(load, common, selected):
    labels = load(f"a,label\n1,{common}\n1,zqx\n", task=None).labels
    with pytest.raises(RecipeError, match=r"--data\.classes") as refusal:
        labels.encode(labels.target_among(selected, lambda: 0.97 * len(selected)))
    assert "zqx" not in str(refusal.value)


def test_a_yes_or_no_label_that_noise_hides_is_not_taken_for_a_number(load):
    with pytest.raises(RecipeError, match="too few units"):
        load("a,label\n1,0\n1,1\n", task=None).labels.target_among([], lambda: 0.0)


def test_two_columns_of_people_are_refused_unless_one_holds_the_other(load):
    header = "user_id,patient_id,amount,is_fraud\n"
    assert load(header + "1,7,1,0\n1,8,2,1\n2,,3,0\n3,,3,0\n").unit == "user"
    with pytest.raises(RecipeError, match="both `user_id` and `patient_id`"):
        load(header + "1,7,1,0\n2,7,2,1\n")
    assert load(header + "1,7,1,0\n2,7,2,1\n", unit="patient_id").unit == "patient"


def test_a_first_row_labelled_y_is_not_published_as_the_header(load):
    rows = "Quist,measles,Y\nRoe,flu,N\nDoe,flu,Y\n"
    with pytest.raises(RecipeError, match="may be a row") as refusal:
        load(rows)
    assert "Quist" not in str(refusal.value)
    assert load(rows, label="y").schema.features == ["measles", "quist"]


@pytest.mark.parametrize(("classes", "scores"), [([], [2.0]), (["a", "b", "c"], [[0.0, 2.0, 1.0]])])
def test_one_held_out_row_is_scored(classes, scores):
    metrics = TableMetrics(Target("classes" if classes else "binary", classes))
    metrics.update(torch.tensor(scores), torch.ones(1))
    assert metrics.finish("test")["test_accuracy"] == 1


def test_an_exported_program_chooses_the_buckets_that_the_reader_does(load):
    values = ["-0", "-3", "2.5", "-2.5", "99999", "1e5", "inf", "", *map(str, range(20))]
    rows = "".join(f"{value},{value},{value},shop {value},0\n" for value in values)
    data = load("a,b,c,d,label\n" + rows, numeric=["b"], categorical=["c"], unit="row")
    read = [read_cells(data.labels.table, key, ".") for key in "abcd"]
    numbers, hashes = (np.stack(parts, 1) for parts in zip(*((one.numbers, one.hashes) for one in read), strict=True))
    hashes = np.where(np.isnan(numbers), hashes.view(np.int64), 0)
    given = read_tensors(data.schema, torch.tensor(numbers), torch.tensor(hashes))
    np.testing.assert_equal([one.numpy() for one in given], list(data.schema.read(data.labels.table)[:2]))
