"""Reads a CSV or Parquet file into named columns, and interprets none of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import RecipeError
from ..tables import Layouts, check_size, column_key, read_records

MAX_BYTES = 1_000_000_000
MAX_COLUMNS = 2000
CELLS_AT_ONCE = 200_000
PARQUET_SUFFIXES = (".parquet", ".pq")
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
        return Table.of(str(path), _read_parquet(path))

    records = read_records(path, layouts, MAX_BYTES)
    _, header = next(records)
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in header]
    # Arrow holds a cell in a fifth of the memory that a Python string takes.
    while block := list(itertools.islice(records, 1 + CELLS_AT_ONCE // len(header))):
        lines.extend(line for line, _ in block)
        for column, cells in zip(chunks, zip(*(cells for _, cells in block), strict=True), strict=True):
            column.append(pa.array(cells, pa.string()))
    columns = [pa.chunked_array(column, pa.string()) for column in chunks]
    return Table.of(str(path), pa.table(columns, names=header), np.array(lines))


def _only_table(folder: Path) -> Path:
    tables: Sequence[Path] = sorted(
        file for file in folder.iterdir() if file.name.lower().endswith(TABLE_SUFFIXES) and file.name[0] != "."
    )
    if len(tables) != 1:
        found = ", ".join(file.name for file in tables[:5]) or "none"
        raise RecipeError(f"{folder} must hold one CSV or Parquet file, but has {found}. Give the file itself.")
    return tables[0]


def _read_parquet(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            # A packed column can be tiny, so the size is that of its cells as numbers.
            check_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns, MAX_BYTES)
            check_size(path, path.stat().st_size, MAX_BYTES)
            return file.read()
    except (OSError, pa.ArrowException) as error:
        raise RecipeError(f"Cannot read {path} as Parquet: {error}") from error
