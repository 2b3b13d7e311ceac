import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_dp
from lightning_dp import recipes, tables

RECIPES = Path(recipes.__file__).parent
PUBLIC = {f"{package.__name__}.{name}" for package in (lightning_dp, tables) for name in package.__all__}


def private_imports(source, depth):
    """What a module that is `depth` packages deep takes from the library, other than public names.

    Importing a module counts, since any of its attributes could then be used.
    """
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not 0 < node.level <= depth:
            module = ".".join(filter(None, ("lightning_dp" if node.level else None, node.module)))
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.partition(".")[0] == "lightning_dp" and name not in PUBLIC]


def test_recipes_import_only_public_names():
    files = {file.relative_to(RECIPES): file.read_text(encoding="utf-8") for file in RECIPES.rglob("*.py")}
    found = {file: names for file, source in files.items() if (names := private_imports(source, len(file.parts)))}
    assert files
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "from lightning_dp.tables.cells import Column",
        "from lightning_dp.tables import cells",
        "from lightning_dp import engine",
        "import lightning_dp.engine",
        "from ...errors import require_number",
        "def late():\n    from lightning_dp.errors import require_number",
    ],
)
def test_the_check_sees_a_private_import(source):
    assert private_imports(source, depth=2)


def test_a_copy_of_the_recipes_stands_on_its_own(tmp_path):
    shutil.copytree(RECIPES, tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    packages = ", ".join(f"mine.{file.parent.name}" for file in RECIPES.glob("*/__init__.py"))
    script = f"import sys, {packages}; assert 'lightning_dp.recipes' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
