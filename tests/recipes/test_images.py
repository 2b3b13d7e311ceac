import pytest
import torch
from PIL import Image, ImageOps

from lightning_dp.recipes import pictures
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.retinopathy import load_image


@pytest.mark.parametrize(
    ("mode", "colour"), [("RGB", (99, 99, 99)), ("RGBA", (198, 198, 198, 128)), ("L", 99), ("I;16", 99 * 257)]
)
def test_every_colour_mode_gives_the_same_pixels(tmp_path, mode, colour):
    Image.new(mode, (50, 50), colour).save(tmp_path / "eye.png")
    assert torch.equal(load_image(tmp_path / "eye.png", 16), torch.full((3, 16, 16), 99, dtype=torch.uint8))


def test_the_cameras_black_border_makes_no_difference(tmp_path):
    retina = Image.radial_gradient("L").point(lambda value: max(value, 50))
    retina.save(tmp_path / "tight.png")
    ImageOps.expand(retina, (200, 10, 90, 40)).save(tmp_path / "wide.png")
    assert torch.equal(load_image(tmp_path / "tight.png", 32), load_image(tmp_path / "wide.png", 32))


@pytest.mark.parametrize(("size", "colour"), [((1, 1), "red"), ((900, 2), "red"), ((40, 30), "black")])
def test_any_shape_and_even_a_blank_image_loads(tmp_path, size, colour):
    Image.new("RGB", size, colour).save(tmp_path / "eye.jpg")
    assert load_image(tmp_path / "eye.jpg", 32).shape == (3, 32, 32)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_file_is_refused_by_name(tmp_path, suffix, kept):
    path = tmp_path / f"eye.{suffix}"
    Image.radial_gradient("L").save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(RecipeError, match=f"eye.{suffix}"):
        load_image(path, 32)


def test_an_image_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 99)
    Image.new("RGB", (10, 10)).save(tmp_path / "eye.png")
    with pytest.raises(RecipeError, match="10 × 10 pixels, and the limit is 99"):
        load_image(tmp_path / "eye.png", 32)


def test_a_folder_is_listed_by_name_through_links_and_without_system_files(tmp_path, caplog):
    for name in ("in/b.PNG", "in/__MACOSX/b.png", "in/.hidden/c.png", "in/Thumbs.db", "in/notes.txt", "out/z.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/a").symlink_to(tmp_path / "out")
    assert pictures.list_pictures(tmp_path / "in", [".png"]) == [tmp_path / "in/a/z.png", tmp_path / "in/b.PNG"]
    assert "1 file(s)" in caplog.text
    assert "notes.txt" in caplog.text
