"""The site builds, its generated reference is whole, and the files that the manual names exist."""

import importlib
import re
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

from tests.docs.pages import PAGES, ROOT

PACKAGES = ["lightning_dp", "lightning_dp.accounting", "lightning_dp.tables", "lightning_dp.tuning.report"]


def test_the_reference_has_every_public_name():
    site = Path("site").resolve()
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(site), strict=True))
    headings = set(re.findall(r'<h\d id="([\w.]+)"', (site / "reference/api.html").read_text(encoding="utf-8")))
    public = {f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__}
    assert public - headings == set()


def test_the_central_classes_are_where_the_architecture_page_says():
    rows = re.findall(r"^\| `(\w+)` \| `([\w/]+\.py)` \|", PAGES["docs/architecture.md"], re.MULTILINE)
    assert len(rows) == 20
    for name, path in rows:
        assert re.search(rf"^class {name}\b", (ROOT / "lightning_dp" / path).read_text(encoding="utf-8"), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`((?:\w+/)*\w+\.py)`", PAGES[page]):
        if path != "train.py":  # the reader's own script
            assert (ROOT / path).exists() or (ROOT / "lightning_dp" / path).exists(), path
