from pathlib import Path

import pytest

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.retinopathy.partition import check_patients_stay_together, split_photographs
from lightning_dp.recipes.retinopathy.photographs import Photograph

UNSPLIT = [Photograph(Path(f"{index}.png"), index % 5, str(index // 4), None) for index in range(2000)]


def sides(photographs, key="key"):
    splits = split_photographs(photographs, test_fraction=0.2, validation_fraction=0.1, key=key)
    return {photograph: name for name, members in splits.items() for photograph in members}


def test_a_photographs_side_does_not_depend_on_the_others():
    assert sides(UNSPLIT[::-7]).items() <= sides(UNSPLIT).items()


def test_a_patient_stays_on_one_side():
    assert len({(photograph.group, side) for photograph, side in sides(UNSPLIT).items()}) == 500


def test_the_split_has_about_the_asked_size_and_follows_its_key():
    assert 320 < list(sides(UNSPLIT).values()).count("test") < 480
    assert sides(UNSPLIT) != sides(UNSPLIT, key="another")


def test_a_validation_split_is_the_test_set_unless_the_table_has_one():
    training, validation, test = (Photograph(Path(name), 0, name, name) for name in ("training", "validation", "test"))
    assert split_photographs([training, validation], 0.2, 0, "key") == {"training": [training], "test": [validation]}
    assert split_photographs([training, validation, test], 0.2, 0, "key")["validation"] == [validation]


def test_a_patient_on_both_sides_is_refused_unless_rows_are_the_unit(caplog):
    splits = {name: [Photograph(Path(f"{name}.png"), 0, "patient", name)] for name in ("training", "test")}
    with pytest.raises(RecipeError, match=r"test\.png is held out, but its patient has training images"):
        check_patients_stay_together(splits, "patient")
    check_patients_stay_together(splits, "row")
    assert "both training and test" in caplog.text
