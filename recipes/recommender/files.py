"""What the readers of ratings and of catalogues share: finding a file's layout and its columns."""

from collections.abc import Sequence
from pathlib import Path

from lightning_dp.tables import Table, column_key, first_line

from ..errors import RecipeError

MAX_BYTES = 1_000_000_000
ITEM_COLUMNS = ("item", "item_id", "movie", "movie_id", "video", "video_id", "product", "product_id")


def has_double_colons(path: Path) -> bool:
    return "::" in first_line(path, MAX_BYTES)


def find_column(table: Table, names: Sequence[str], remedy: str) -> str | None:
    """The one column that has any of `names`, as the table spells it."""
    keys = set(map(column_key, names))
    found = [name for name in table.header if column_key(name) in keys]
    if len(found) > 1:
        raise RecipeError(f"{table.source}: either `{found[0]}` or `{found[1]}` could be meant. {remedy}")
    return found[0] if found else None
