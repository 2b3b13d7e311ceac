from pathlib import Path

import pytest

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.text import TextData
from lightning_dp.recipes.text.classes import Classes
from lightning_dp.tables import Table


def read(content, **options):
    Path("table.csv").write_text(content, encoding="utf-8")
    return TextData("table.csv", **{"test_fraction": 0, **options})


def folder(**files):
    Path("folder").mkdir()
    for name, content in files.items():
        Path(f"folder/{name}.csv").write_text(content)
    return "folder"


def texts(data):
    return {name: split.texts.tolist() for name, split in data.splits.items()}


def places(declared, *labels):
    return Classes(declared).read(Table.of("table", {"label": list(labels)}), "label").tolist()


def test_a_label_means_the_same_whatever_the_other_rows_hold():
    assert places(None, "1", "No", "TRUE", "0.0", "negative") == [1, 0, 1, 0, 0]
    assert places(None, "1.000000E+00") == [1]
    assert places(5, 4.0, 2.0) == [4, 2]
    assert places(["Very low", 7, "high"], "HIGH", "very  low", "7") == [2, 0, 1]


@pytest.mark.parametrize(
    ("declared", "label", "message"),
    [
        (None, "2", r"row 1: `label` is '2'. The classes are 0, 1. Declare"),
        (["negative", "neutral", "positive"], "1", "The classes are negative, neutral, positive"),
        (None, "", "Give every row a label"),
        (["a", "A"], "a", "differ in more than letter case"),
        (1, "0", "from 2 to 1,000 classes"),
    ],
)
def test_a_class_that_was_not_declared_is_refused(declared, label, message):
    with pytest.raises(RecipeError, match=message):
        places(declared, label)


def test_a_table_is_read_as_a_spreadsheet_saves_it():
    data = read('\ufeffExport\r\n\r\nReview;Sentiment\r\n"Good; ""very""\r\ngood";1\r\n;\r\nNA;0\r\n')
    assert texts(data) == {"training": ['Good; "very" good', "NA"]}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("words,label\na,1\n", {}, "--data.text COLUMN"),
        ("text,review,label\na,b,1\n", {}, "both `text` and `review`. Choose with `--data.text"),
        ("text,label\n", {}, "has no rows"),
        ("text,label\na,1\n ,0\n", {}, "line 3: `text` is empty"),
        ("text,label\na,1\n", {"label": "text"}, "another column than the text"),
        ("text,label\na,1\n", {"unit": "label"}, "another column than the text and the label"),
        ("text,label,email\na,1,x@y.org\nb,0,x@y.org\n", {}, "--data.unit email"),
        ("text,label,user_id\na,1,7\nb,0,\n", {}, "line 3: `user_id`.*--data.unit row"),
        ("text,label,split\na,1,test\n", {}, "no row left to train on"),
    ],
)
def test_a_table_in_doubt_is_refused_with_the_remedy(content, options, message):
    with pytest.raises(RecipeError, match=message):
        read(content, **options)


@pytest.mark.parametrize(("unit", "word"), [(None, "user"), ("user", "user"), ("User ID", "user"), ("row", None)])
def test_a_person_stays_on_one_side_however_their_id_is_spelled(unit, word):
    rows = "".join(f"text {user},1,{user}\nmore {user},0,00{user}\n" for user in range(1, 40))
    data = read(f"text,label,user_id\n{rows}", unit=unit, test_fraction=0.3, validation_fraction=0.3)
    assert data.unit == word
    assert len(data.splits) == 3
    assert sum(len(set(split.owners)) for split in data.splits.values()) == 39
    assert not data.tests_on_protected_units


def test_removing_a_row_moves_no_other_between_the_splits():
    rows = [f"text {number},1\n" for number in range(40)]
    whole, fewer = (texts(read("text,label\n" + "".join(part), test_fraction=0.5)) for part in (rows, rows[1:]))
    assert {name: [text for text in split if text != "text 0"] for name, split in whole.items()} == fewer


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train", "dev"], {"training": ["train"], "test": ["dev"]}),
        (["train", "dev", "test"], {"training": ["train"], "validation": ["dev"], "test": ["test"]}),
        (["reviews"], {"training": ["reviews"]}),
    ],
)
def test_the_files_of_a_folder_are_its_splits(names, expected):
    path = folder(**{name: f"text,label\n{name},1\n" for name in names})
    assert texts(TextData(path, test_fraction=0.999 if len(names) > 1 else 0)) == expected


def test_a_person_in_two_files_marks_the_test_figures():
    path = folder(train="text,label,user\na,1,7\n", test="text,label,user\nb,0,8\nc,1,007\n")
    assert TextData(path).tests_on_protected_units


@pytest.mark.parametrize(("test", "left"), [("b,0,8\nc,1,007\n", {"test": ["b"]}), ("c,1,007\n", {})])
def test_a_trained_person_can_be_dropped_from_the_held_out_files(test, left):
    data = TextData(folder(train="text,label,user\na,1,7\n", test=f"text,label,user\n{test}"))
    data.drop_protected_held_out_rows()
    assert texts(data) == {"training": ["a"], **left}
    assert not data.tests_on_protected_units


@pytest.mark.parametrize(("unit_case", "is_same"), [(None, True), ("ignore", True), ("keep", False)])
def test_an_id_in_another_letter_case_in_another_file_is_the_same_person(unit_case, is_same):
    path = folder(train="text,label,user\na,1,Ab7\n", test="text,label,user\nb,0,cd8\nc,1,aB7\n")
    data = TextData(path, unit_case=unit_case)
    assert data.tests_on_protected_units is is_same
    data.drop_protected_held_out_rows()
    assert texts(data)["test"] == (["b"] if is_same else ["b", "c"])
