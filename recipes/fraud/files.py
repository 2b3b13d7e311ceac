"""Reads a CSV or Parquet file into named columns, and interprets none of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_dp.tables.columns import PARQUET_SUFFIXES, read_columns, read_parquet
from lightning_dp.tables.records import Layouts, column_key, open_delimited

from ..errors import RecipeError

MAX_BYTES = 1_000_000_000
MAX_COLUMNS = 2000
TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", *PARQUET_SUFFIXES)


@dataclass(frozen=True)
class Table:
    """Columns under their `column_key`, with their names as written, and where each row is in the file."""

    source: str
    columns: dict[str, pa.ChunkedArray]
    names: dict[str, str]
    lines: np.ndarray | None = None

    @classmethod
    def of(cls, source: str, table: pa.Table, lines: np.ndarray | None = None) -> "Table":
        if not table.num_rows:
            raise RecipeError(f"{source} has no rows.")
        if table.num_columns > MAX_COLUMNS:
            raise RecipeError(f"{source} has {table.num_columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
        columns, names = {}, dict[str, str]()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if (key := column_key(name)) in names:
                raise RecipeError(f"{source} has columns named `{names[key]}` and `{name}`. Rename or remove one.")
            if key:  # a column with no name is a row number or a margin
                columns[key], names[key] = column, name
        return cls(source, columns, names, lines)

    def text(self, key: str) -> pa.Array:
        """A column in lower case, with empty text for null."""
        try:
            text = self.columns[key].cast(pa.large_string()).combine_chunks()
        except pa.ArrowException as error:
            raise RecipeError(
                f"{self.source}: `{self.names[key]}` holds {self.columns[key].type}, which is neither a number nor "
                "text. Leave it out with `--data.ignore+ COLUMN`."
            ) from error
        return pc.utf8_lower(pc.utf8_trim(text.fill_null(""), " \t\n\xa0'"))

    def about(self, key: str, rows: np.ndarray) -> str:
        """Names the first cell that the mask `rows` selects."""
        row = int(rows.argmax())
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        value = self.columns[key][row].as_py()
        return f"{self.source}, {place}: `{self.names[key]}` is {'empty' if value in ('', None) else repr(value)}"

    def refuse(self, key: str, rows: np.ndarray, problem: str) -> None:
        if rows.any():
            raise RecipeError(f"{self.about(key, rows)}. {problem}")


def read_file(path: Path, layouts: Layouts) -> Table:
    """The table at `path`, or the only one in that folder. In text, the header is the line with one of `layouts`."""
    if path.is_dir():
        path = _only_table(path)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return Table.of(str(path), read_parquet(path, MAX_BYTES))
    return Table.of(str(path), *read_columns(path, open_delimited(path, layouts, MAX_BYTES), MAX_BYTES))


def _only_table(folder: Path) -> Path:
    tables: Sequence[Path] = sorted(
        file for file in folder.iterdir() if file.name.lower().endswith(TABLE_SUFFIXES) and file.name[0] != "."
    )
    if len(tables) != 1:
        found = ", ".join(file.name for file in tables[:5]) or "none"
        raise RecipeError(f"{folder} must hold one CSV or Parquet file, but has {found}. Give the file itself.")
    return tables[0]
