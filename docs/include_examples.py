"""MkDocs hooks that put the scripts of examples/ on one page of the site.

The pages link to the scripts themselves, which suits a reader of the plain files. A site cannot link outside its own
folder, so there each such link leads to the script's place on that page.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sections = ["# Examples", "Each of these scripts in `examples/` is complete, and runs offline in a few seconds."]
    for script in sorted(EXAMPLES.glob("*.py")):
        sections += [f"## {script.stem}", f"```python\n{script.read_text(encoding='utf-8')}```"]
    files.append(File.generated(config, "examples.md", content="\n\n".join(sections)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\.\./examples/(\w+)\.py\)", r"examples.md#\1)", markdown)
