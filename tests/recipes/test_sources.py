import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.retinopathy import FundusData, load_image
from lightning_dp.recipes.retinopathy.sources import read_photographs
from tests.recipes.folders import deepdrid_folder, eyepacs_folder, image_files, kaggle_folder, medmnist_file


@pytest.mark.parametrize("images", ["train", "resized_train/resized_train", "."])
def test_eyepacs_file_names_give_the_patient(tmp_path, images):
    photographs = read_photographs(eyepacs_folder(tmp_path / "eyes", patients=3, images=images))
    assert [photograph.patient for photograph in photographs] == list("001122")


def test_the_unit_is_the_patient_wherever_the_data_names_one(tmp_path):
    assert FundusData(str(deepdrid_folder(tmp_path / "a"))).unit == "patient"
    assert FundusData(str(eyepacs_folder(tmp_path / "b"))).unit == "patient"
    assert FundusData(str(tmp_path / "b"), unit="row").unit == "row"
    assert FundusData(str(kaggle_folder(tmp_path / "c", 8))).unit == "row"
    with pytest.raises(RecipeError, match=r"`data\.unit` is patient, but nothing says whose eye .*0000"):
        FundusData(str(tmp_path / "c"), unit="patient")


def test_one_unnamed_file_does_not_quietly_weaken_the_unit(tmp_path):
    image_files(tmp_path, "0/1_left.png", "2/1_right.png", "2/scan.png")
    with pytest.raises(RecipeError, match=r"scan\.png.*--data\.unit row"):
        FundusData(str(tmp_path))


@pytest.mark.parametrize(
    "names",
    ["0 1 2 3 4", "No_DR Mild Moderate Severe Proliferate_DR", "0-none grade_1 02 Severe_NPDR PDR"],
)
def test_class_folders_are_named_by_number_or_in_words(tmp_path, names):
    image_files(tmp_path, *(f"{name}/{grade}.PNG" for grade, name in enumerate(names.split())))
    (tmp_path / ".DS_Store").touch()
    assert {int(p.image.stem): p.grade for p in read_photographs(tmp_path)} == {grade: grade for grade in range(5)}


def test_class_folders_can_be_split_and_can_name_patients(tmp_path):
    image_files(tmp_path, "Train/0/07_left.jpg", "Train/3/more/7_right-flipped.jpg", "test/referable/8_l1.png")
    found = [(p.split, p.grade, p.patient) for p in read_photographs(tmp_path)]
    assert found == [("training", 0, "7"), ("training", 3, "7"), ("test", 2, "8")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("0/a.png cats/b.png", "cats is not named for a grade"),
        ("0/a.png 5/b.png", "5 is not named for a grade"),
        ("0/a.png 1/b.png", "grades 0 and 1 only"),
        ("0/a.png b.png", r"b\.png has no grade"),
        ("0/a.png 2/b.tif", r"b\.tif is not a PNG or JPEG"),
        ("", "holds no class folders, labels file"),
    ],
)
def test_class_folders_that_would_lose_or_misread_an_image_are_refused(tmp_path, files, message):
    with pytest.raises(RecipeError, match=message):
        read_photographs(image_files(tmp_path, *files.split()))


def test_a_folder_with_two_tables_needs_one_named(tmp_path):
    kaggle_folder(deepdrid_folder(tmp_path, patients=1), 3)
    with pytest.raises(RecipeError, match=r"labels\.csv and train\.csv"):
        read_photographs(tmp_path)
    assert len(read_photographs(tmp_path / "train.csv")) == 3


def test_a_medmnist_image_reads_as_the_same_file_would(tmp_path):
    arrays = np.load(medmnist_file(tmp_path / "eyes.npz"))
    splits = FundusData(str(tmp_path)).photographs
    assert {name: len(members) for name, members in splits.items()} == {"training": 12, "validation": 4, "test": 6}
    assert [photograph.grade for photograph in splits["test"]] == arrays["test_labels"].ravel().tolist()
    Image.fromarray(arrays["test_images"][5]).save(tmp_path / "same.png")
    assert torch.equal(load_image(splits["test"][5].image, 32), load_image(tmp_path / "same.png", 32))


def test_a_medmnist_array_is_never_held_in_memory(tmp_path):
    images = np.zeros((400, 256, 256), np.uint8)
    path = medmnist_file(tmp_path / "eyes.npz", train_images=images, train_labels=np.zeros(400))
    tracemalloc.start()
    try:
        read_photographs(path)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"train_labels": None}, "no `train_labels`"),
        ({"train_labels": np.full(12, 7)}, r"`train_labels\[0\]` must be a grade from 0 to 4, but is 7"),
        ({"test_labels": np.zeros(5)}, "`test_images` has 6 entries, but `test_labels` has 5"),
        ({"test_labels": np.array([None] * 6)}, "one number for each image"),
        ({"val_images": np.zeros((4, 8, 8, 3))}, "must be uint8"),
        ({"val_images": np.zeros((4, 3, 8, 8), np.uint8)}, r"shape \(4, 3, 8, 8\)"),
        ({"val_images": np.zeros((4, 8, 8), np.uint8, order="F")}, "Fortran order"),
    ],
)
def test_a_bad_medmnist_array_is_named(tmp_path, replaced, message):
    with pytest.raises(RecipeError, match=rf"eyes\.npz.*{message}"):
        read_photographs(medmnist_file(tmp_path / "eyes.npz", **replaced))


def test_a_truncated_medmnist_file_is_named(tmp_path):
    path = medmnist_file(tmp_path / "eyes.npz")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(RecipeError, match=r"Cannot read .*eyes\.npz"):
        read_photographs(path)


def test_an_archived_images_side_does_not_depend_on_its_position(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)

    def trained_on(images):
        np.savez(tmp_path / "eyes.npz", train_images=images, train_labels=np.zeros(len(images)))
        photographs = FundusData(str(tmp_path), validation_fraction=0.2).photographs["training"]
        return {images[photograph.image.index].tobytes() for photograph in photographs}

    assert trained_on(images) - {images[0].tobytes()} == trained_on(images[1:])
