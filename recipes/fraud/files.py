"""Finds the table of payments, and holds it to this recipe's limits."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lightning_dp.tables.columns import PARQUET_SUFFIXES
from lightning_dp.tables.records import Layouts
from lightning_dp.tables.table import Table, read_table

from ..errors import RecipeError

MAX_BYTES = 1_000_000_000
MAX_COLUMNS = 2000
TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", *PARQUET_SUFFIXES)


def read_file(path: Path, layouts: Layouts) -> Table:
    """The table at `path`, or the only one in that folder. In text, the header is the line with one of `layouts`."""
    table = read_table(_only_table(path) if path.is_dir() else path, layouts, MAX_BYTES)
    if not len(table):
        raise RecipeError(f"{table.source} has no rows.")
    if len(table.header) > MAX_COLUMNS:
        raise RecipeError(f"{table.source} has {len(table.header):,} columns, and the limit is {MAX_COLUMNS:,}.")
    return table


def lower_text(table: Table, key: str) -> pa.Array:
    """A column in lower case, with empty text for null."""
    column = table.column(key)
    try:
        text = column.cells.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException as error:
        raise RecipeError(
            f"{table.source}: `{column.name}` holds {column.cells.type}, which is neither a number nor text. Leave it "
            "out with `--data.ignore+ COLUMN`."
        ) from error
    return pc.utf8_lower(pc.utf8_trim(text.fill_null(""), " \t\n\xa0'"))


def _only_table(folder: Path) -> Path:
    tables: Sequence[Path] = sorted(
        file for file in folder.iterdir() if file.name.lower().endswith(TABLE_SUFFIXES) and file.name[0] != "."
    )
    if len(tables) != 1:
        found = ", ".join(file.name for file in tables[:5]) or "none"
        raise RecipeError(f"{folder} must hold one CSV or Parquet file, but has {found}. Give the file itself.")
    return tables[0]
