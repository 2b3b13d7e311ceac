import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.mnist import DigitClassifier, DigitData, archives
from lightning_dp.recipes.mnist.framing import deskew, frame
from lightning_dp.recipes.mnist.scattering import Scattering
from lightning_dp.recipes.mnist.sources import read_digits
from lightning_dp.recipes.mnist.synthetic import synthetic_digits

DIGITS = synthetic_digits(20, seed="inputs")
X, Y = DIGITS.images[..., 0], DIGITS.labels


def features_and_labels(path):
    digits = read_digits(path, classes=10)["training"]
    return DigitClassifier().embed(digits.images), digits.labels.tolist()


def assert_reads_as_clean(path):
    features, labels = features_and_labels(path)
    torch.testing.assert_close(features, DigitClassifier().embed(DIGITS.images), atol=1e-3, rtol=0)
    assert labels == Y.tolist()


def torchvision_folder(root, name="MNIST"):
    (raw := root / name / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, *X.shape) + X.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(Y)) + bytes(Y.tolist()))
    return raw


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X, "y_train": Y},
        {"X_train": X.reshape(-1, 784), "Y_train": Y.astype(float)},
        {"train_images": X[..., None].repeat(3, axis=3), "train_labels": Y[:, None].astype(np.uint8)},
        {"x": (X[:, None] / 255 - 0.1307) / 0.3081, "y": np.eye(10)[Y]},
        {"images": (255 - X).astype(">u2"), "labels": Y.astype(">i4")},
    ],
    ids=["Keras", "flat", "MedMNIST in colour", "standardised and one-hot", "dark ink and big-endian"],
)
def test_every_usual_way_to_save_digits_gives_the_same_features(tmp_path, arrays):
    np.savez_compressed(tmp_path / "digits.npz", **arrays)
    assert_reads_as_clean(tmp_path / "digits.npz")
    assert_reads_as_clean(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pixels": X}, "must hold `x_train` and `y_train`, but has `pixels`"),
        ({"x_train": X}, "no `y_train`"),
        ({"x": X, "y": Y, "x_train": X}, "both `x_train` and `x`"),
        ({"x": X, "X": X, "y": Y}, "letter case"),
        ({"x": X, "y": Y[1:]}, "each of the 20 images one label"),
        ({"x": X, "y": np.where(np.arange(20) == 3, 10, Y)}, r"Label 3 of `y` .* is 10.*`model\.classes`"),
        ({"x": X, "y": Y + 0.5}, "Label 0 .* whole number"),
        ({"x": X, "y": Y.astype(str)}, "real numbers"),
        ({"x": X.astype(object), "y": Y}, "Cannot read"),
        ({"x": X[:0], "y": Y[:0]}, "has 0 images"),
        ({"x": X[:, 0], "y": Y}, r"shape \(20, 28\)"),
        ({"x": np.where(np.arange(20)[:, None, None] == 7, np.nan, X), "y": Y}, "Image 7 of `x`.*NaN"),
    ],
)
def test_a_bad_archive_is_refused_with_its_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "digits.npz", **arrays)
    with pytest.raises(RecipeError, match=message):
        read_digits(tmp_path, classes=10)


def test_damaged_oversized_and_rival_archives_are_refused(tmp_path, monkeypatch):
    (tmp_path / "a.npz").write_text("label,pixel\n")
    np.savez(tmp_path / "b.npz", x=X, y=Y)
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    for name, message in {"a.npz": "not a zip", "b.npz": "the limit is 1,000", "": "a.npz and b.npz"}.items():
        with pytest.raises(RecipeError, match=message):
            read_digits(tmp_path / name, classes=10)


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST"])
def test_a_torchvision_folder_is_found_from_any_of_its_levels(tmp_path, name):
    raw = torchvision_folder(tmp_path, name)
    for path in (tmp_path, raw.parent, raw):
        assert_reads_as_clean(path)
    (raw / "t10k-images-idx3-ubyte").write_bytes(b"cut short")
    with pytest.raises(RecipeError, match="cannot read the test split"):
        read_digits(tmp_path, classes=10)


def test_nothing_is_downloaded_unless_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "download", lambda dataset: torchvision_folder(dataset.root))
    DigitData(str(tmp_path)).prepare_data()
    with pytest.raises(RecipeError, match=r"--data\.download true"):
        read_digits(tmp_path, classes=10)
    DigitData(str(tmp_path), download=True).prepare_data()
    assert_reads_as_clean(tmp_path)


def test_features_depend_on_their_own_image_alone_and_have_at_most_unit_length():
    odd = np.stack([np.zeros((28, 28)), np.full((28, 28), 9.0), 1e30 * np.eye(28), np.eye(28)[[5] * 28].T])
    together = DigitClassifier().embed(np.concatenate([odd, X[:1]])[..., None]).float()
    torch.testing.assert_close(together[-1], DigitClassifier().embed(DIGITS.images[:1])[0].float(), atol=1e-4, rtol=0)
    assert (together.norm(dim=1) < 1.001).all()


def test_deskewing_stands_a_slanted_stroke_upright_in_the_middle():
    image = torch.zeros(1, 28, 28)
    for row in range(4, 20):
        image[0, row, 3 + row // 2 : 5 + row // 2] = 1
    upright = deskew(image)[0]
    assert upright[6:22, 12:16].sum() / upright.sum() > 0.95


def test_each_wavelet_answers_to_its_own_direction():
    stripes = torch.cos(0.75 * torch.pi * torch.arange(28)).expand(1, 28, 28)
    strongest = [Scattering()(image)[0, 1:9, 3, 3].argmax().item() for image in (stripes, stripes.mT)]
    assert strongest == [0, 4]


@pytest.mark.parametrize("shape", [(8, 8), (100, 40), (4, 500)])
def test_any_size_is_fitted_into_the_frame(shape):
    assert frame(torch.rand(2, *shape)).shape == (2, 28, 28)


@pytest.fixture
def model():
    model = DigitClassifier()
    with torch.no_grad():  # class k answers to the k-th image
        model.head.weight.copy_(5 * model.embed(DIGITS.images[:10]))
    return model


def test_pictures_are_predicted_in_order_however_they_were_saved(tmp_path, model, caplog):
    def black_on_clear(pixels):
        return Image.fromarray(np.dstack([np.zeros_like(pixels), pixels]))

    (tmp_path / "more").mkdir()
    pictures = {
        "0.png": Image.fromarray(X[0]),
        "1.JPG": Image.fromarray(255 - X[1]).resize((560, 560), Image.Resampling.BICUBIC).convert("RGB"),
        "2.png": black_on_clear(X[2]),
        "3.png": Image.fromarray(X[3].astype(np.uint16) * 257),
        "more/4.bmp": Image.fromarray(X[4]).convert("P"),
    }
    for name, picture in pictures.items():
        picture.save(tmp_path / name)
    (tmp_path / "._0.png").write_text("left by macOS")
    (tmp_path / "notes.txt").touch()

    table = model.predict_file(tmp_path)
    assert table["image"].tolist() == list(pictures)
    assert table["prediction"].tolist() == [0, 1, 2, 3, 4]
    assert table.filter(like="probability_").sum(axis=1).tolist() == pytest.approx([1] * 5, abs=1e-5)
    assert "notes.txt" in caplog.text
    assert model.predict_file(tmp_path / "2.png")["prediction"].tolist() == [2]


@pytest.mark.parametrize(("name", "others"), [("x_test", {"x_train": X[10:]}), ("x", {"y": Y}), ("arr_0", {})])
def test_predictions_for_an_archive_name_the_array_that_was_used(tmp_path, model, name, others):
    np.savez(tmp_path / "new.npz", **{name: X}, **others)
    table = model.predict_file(tmp_path / "new.npz")
    assert table["image"].tolist() == [f"{name}[{index}]" for index in range(20)]
    assert table["prediction"].tolist()[:10] == list(range(10))


def test_what_cannot_be_predicted_on_is_named(tmp_path, model):
    with pytest.raises(RecipeError, match="holds no image"):
        model.predict_file(tmp_path)
    (tmp_path / "broken.png").write_text("not a picture")
    with pytest.raises(RecipeError, match=r"broken\.png"):
        model.predict_file(tmp_path)
    np.savez(tmp_path / "two.npz", a=X, b=X)
    with pytest.raises(RecipeError, match="has `a`, `b`"):
        model.predict_file(tmp_path / "two.npz")
