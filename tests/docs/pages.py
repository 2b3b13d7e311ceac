"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def commands(language, block):
    """Each call of the program in a shell block: its arguments, and the lines shown as its output."""
    block = block.replace("\\\n", "")
    for entry in re.split(r"^\$ ", block, flags=re.MULTILINE) if language == "console" else block.splitlines():
        line, *shown = entry.split("\n")
        if call := re.search(r"(?:lightning-dp|-m lightning_dp\.cli) (.*)", line):
            yield shlex.split(call[1], comments=True), shown
