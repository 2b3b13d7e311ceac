"""The generated reference is whole, and the files that the manual names exist."""

import re

import pytest

import lightning_dp
from tests.docs.pages import PAGES, ROOT

SUBPACKAGES = ["accounting", "tuning.report"]


def test_the_reference_has_every_public_name_once():
    listed = re.findall(r"^::: lightning_dp\.(\S+)$", PAGES["docs/reference/api.md"], re.MULTILINE)
    assert sorted(listed) == sorted([*lightning_dp.__all__, *SUBPACKAGES])


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`((?:\w+/)*\w+\.py)`", PAGES[page]):
        if path != "train.py":  # the reader's own script
            assert (ROOT / path).exists() or (ROOT / "lightning_dp" / path).exists(), path
