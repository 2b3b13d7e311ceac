"""What the readers of ratings and of catalogues share: finding a file, its layout and its columns."""

from collections.abc import Sequence
from pathlib import Path

from lightning_dp.tables.columns import is_parquet
from lightning_dp.tables.records import column_key, first_line
from lightning_dp.tables.table import Table

from ..errors import RecipeError

MAX_BYTES = 1_000_000_000
ITEM_COLUMNS = ("item", "item_id", "movie", "movie_id", "video", "video_id", "product", "product_id")


def find_in(folder: Path, names: Sequence[str]) -> Path | None:
    """The file that has one of `names`, in any letter case."""
    found = sorted(file for file in folder.iterdir() if file.name.casefold() in names)
    if len(found) > 1:
        raise RecipeError(f"{folder} holds both {found[0].name} and {found[1].name}. Give the path of the file to use.")
    return found[0] if found else None


def has_double_colons(path: Path) -> bool:
    return not is_parquet(path) and "::" in first_line(path, MAX_BYTES)


def find_column(table: Table, names: Sequence[str], remedy: str) -> str | None:
    """The one column that has any of `names`, as the table spells it."""
    keys = set(map(column_key, names))
    found = [name for name in table.header if column_key(name) in keys]
    if len(found) > 1:
        raise RecipeError(f"{table.source}: either `{found[0]}` or `{found[1]}` could be meant. {remedy}")
    return found[0] if found else None
