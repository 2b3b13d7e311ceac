import importlib.metadata
import tomllib
from pathlib import Path

import pytest

import lightning_dp

ROOT = Path(__file__).parents[1]


def test_a_wheel_would_hold_every_package():
    found = [path for top in ("lightning_dp", "recipes") for path in (ROOT / top).rglob("__init__.py")]
    names = {".".join(path.parent.relative_to(ROOT).parts).replace("recipes", "lightning_dp.recipes") for path in found}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(project["tool"]["setuptools"]["packages"]) == names


@pytest.mark.parametrize("name", lightning_dp.__all__)
def test_every_public_name_is_at_home(name):
    assert getattr(lightning_dp, name).__name__ == name


def test_the_version_is_that_of_the_installed_package():
    assert lightning_dp.__version__ == importlib.metadata.version("lightning-dp")
