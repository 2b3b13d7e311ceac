import shutil

import pytest

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.retinopathy.sources import read_photographs
from tests.recipes.folders import deepdrid_folder, kaggle_folder


def test_a_deepdrid_grade_is_the_eyes_and_not_the_patients(tmp_path):
    photographs = read_photographs(deepdrid_folder(tmp_path, patients=3))
    assert [photograph.grade for photograph in photographs] == [0, 1, 2, 3, 4, 0]
    assert [photograph.patient for photograph in photographs] == list("001122")


def test_windows_paths_and_written_out_blanks_read_the_same(tmp_path):
    table = deepdrid_folder(tmp_path) / "labels.csv"
    clean = read_photographs(tmp_path)
    table.write_text(table.read_text().replace("/", "\\").replace(",,", ",NA,").replace("training", "Train"))
    assert read_photographs(tmp_path) == clean


@pytest.mark.parametrize("row", ["0001,2", "0001,2.0", '0001,"2,00"', "0001,2.0e+00", "0001.PNG,02"])
def test_a_kaggle_row_reads_the_same_however_it_is_spelt(tmp_path, row):
    (kaggle_folder(tmp_path, 2) / "train.csv").write_text(f"id_code,diagnosis\n{row}\n")
    (photograph,) = read_photographs(tmp_path)
    assert (photograph.image.name, photograph.grade) == ("0001.png", 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0001,5", "`diagnosis` must be a grade from 0 to 4, but is '5'"),
        ("0001,1.5", "but is '1.5'"),
        ("0001,nan", "but is 'nan'"),
        ("0001", "but is ''"),
        (",1", "`id_code` is empty"),
        ("abc,1", "there is no PNG or JPEG image 'abc'"),
        ("1,1", "There is 0001.png: the id seems to have lost"),
        ("1.23E+11,1", "rewritten the id as a number"),
        ("0000.jpeg,1", "duplicate of line 2"),
    ],
)
def test_a_bad_kaggle_row_is_refused_by_line(tmp_path, row, message):
    (kaggle_folder(tmp_path, 2) / "train.csv").write_text(f"id_code,diagnosis\n0000,0\n{row}\n")
    with pytest.raises(RecipeError, match=f"train.csv, line 3: .*{message}"):
        read_photographs(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,0_r1,images/0_r1.jpg,1,1,4,training", "both are"),
        ("0,0_r1,images/0_r1.jpg,,,4,training", "neither is"),
        ("0,0_r1,images/0_r1.jpg,,1,4,other", "`split` must be"),
        (",0_r1,images/0_r1.jpg,,1,4,training", "`patient_id` is missing"),
        ("0,0_l1,images/0_r1.jpg,,1,4,training", "0_l1 is a duplicate"),
        ("0,other,images/../images/0_l1.jpg,,1,4,training", "0_l1.jpg is a duplicate"),
    ],
)
def test_a_bad_deepdrid_row_is_refused_by_line(tmp_path, row, message):
    table = deepdrid_folder(tmp_path, patients=1) / "labels.csv"
    table.write_text("\n".join([*table.read_text().splitlines()[:2], row]))
    with pytest.raises(RecipeError, match=f"labels.csv, line 3: .*{message}"):
        read_photographs(tmp_path)


def test_an_id_that_fits_two_files_is_not_guessed(tmp_path):
    images = kaggle_folder(tmp_path, 2) / "train_images"
    shutil.copy(images / "0000.jpeg", images / "0001.jpg")
    with pytest.raises(RecipeError, match=r"could be .*0001\.jpg or .*0001\.png"):
        read_photographs(tmp_path)


@pytest.mark.parametrize("column", ["patient_id", "Patient", "subject_id", "MRN"])
def test_a_patient_column_is_found_by_its_usual_names(tmp_path, column):
    (kaggle_folder(tmp_path, 2) / "train.csv").write_text(f"id_code,diagnosis,{column}\n0000,2,ann\n0001,2,Ann\n")
    assert [photograph.patient for photograph in read_photographs(tmp_path, case="ignore")] == ["ann", "ann"]
