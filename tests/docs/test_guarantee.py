"""The files from which ε can be checked are few enough to read, and need no knowledge of Lightning."""

import re
import subprocess
import sys

from lightning_dp import core
from tests.docs.pages import PAGES, ROOT

SOURCE_FILE = re.compile(r"`([\w/]+\.py)`")


def reading_list():
    section = PAGES["docs/guarantee.md"].split("## Check it yourself\n")[1]
    numbered = next(paragraph for paragraph in section.split("\n\n") if paragraph.startswith("1. "))
    return SOURCE_FILE.findall(numbered)


def test_the_page_and_the_core_give_the_same_files_in_the_same_order():
    assert reading_list() == SOURCE_FILE.findall(core.__doc__)


def test_they_have_at_most_2000_lines():
    sources = [(ROOT / "lightning_dp" / path).read_text(encoding="utf-8") for path in reading_list()]
    assert 0 < sum(len(source.splitlines()) for source in sources) <= 2000


def test_they_import_no_lightning():
    modules = ", ".join("lightning_dp." + path.removesuffix(".py").replace("/", ".") for path in reading_list())
    script = f"import sys, {modules}; assert not {{'lightning', 'pytorch_lightning'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
