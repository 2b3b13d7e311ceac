"""The one reader of tables. It finds the columns of a file or a DataFrame, and interprets none of them."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_dp.tables.cells import Column, as_arrow, distinct_texts, place_of
from lightning_dp.tables.columns import is_parquet, read_columns, read_parquet, read_row_by_row
from lightning_dp.tables.records import InputError, Layouts, column_key, open_delimited, open_headerless


@dataclass(frozen=True, slots=True)
class Row:
    source: str
    place: str
    cells: dict[str, str]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.source}, {self.place}: {problem}")


@dataclass(frozen=True)
class Table:
    """Columns, which are found by name whatever its letter case, spacing and punctuation.

    Attributes:
        source: What a message calls the table.
        header: Every name as it was written, also of columns that were not read.
        columns: The columns that were read, under their `column_key`.
        lines: The line of each row in a text file.
        separator: What parts the cells in a text file.
    """

    source: str
    header: list[str]
    columns: dict[str, pa.ChunkedArray]
    lines: np.ndarray | None = None
    separator: str = ""

    @classmethod
    def of(cls, source: str, data: Any, wanted: Collection[str] | None = None) -> "Table":
        """`data` is an Arrow table, a DataFrame or a mapping. Only the `wanted` columns are converted."""
        pairs = zip(data.column_names, data.columns, strict=True) if isinstance(data, pa.Table) else data.items()
        named = [(str(name), values) for name, values in pairs]
        columns = {column_key(name): as_arrow(name, values) for name, values in named if _is_wanted(name, wanted)}
        if len({len(column) for column in columns.values()}) > 1:
            raise InputError(f"The columns of `{source}` differ in length.")
        return cls(source, [name for name, _ in named], columns)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each column's name as it was written, under its `column_key`."""
        return {column_key(name): name for name in self.header if column_key(name) in self.columns}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.columns

    def column(self, name: str) -> Column:
        key = column_key(name)
        if len(alike := [written for written in self.header if column_key(written) == key]) > 1:
            raise InputError(f"{self.source} has columns named `{alike[0]}` and `{alike[1]}`. Rename or remove one.")
        return Column(self.source, self.names[key], self.columns[key], self.lines, self.separator)

    def rows(self, names: Sequence[str]) -> Iterator[Row]:
        """Each row's text in those of `names` that the table has. For tables that are small enough for a loop."""
        columns = {}
        for name in names:
            if name in self:
                indices, texts = distinct_texts(self.column(name))
                columns[name] = texts.take(indices).to_pylist()
        for row in range(len(self)):
            yield Row(self.source, place_of(row, self.lines), {name: cells[row] for name, cells in columns.items()})

    def about(self, name: str, rows: np.ndarray) -> str:
        """Quotes the first cell that the mask `rows` selects."""
        column, row = self.column(name), int(rows.argmax())
        value = column.cells[row].as_py()
        return (
            f"{self.source}, {column.place(row)}: `{column.name}` is {'empty' if value in ('', None) else repr(value)}"
        )

    def refuse(self, name: str, rows: np.ndarray, problem: str) -> None:
        """Unlike `Column.refuse`, this quotes the cell."""
        if rows.any():
            raise InputError(f"{self.about(name, rows)}. {problem}")


def read_table(
    path: Path,
    layouts: Layouts,
    max_bytes: int,
    *,
    wanted: Collection[str] | None = None,
    errors: str = "strict",
    may_be_a_list: bool = False,
) -> Table:
    """Read a Parquet file, or delimited text that may be gzipped. Text stays text.

    Args:
        layouts: In text, the header is the first line that holds all the names of one of these.
        wanted: The columns to keep. By default, all that have a name.
        errors: What to do with bytes that are not UTF-8, as for `open`.
        may_be_a_list: A name alone on its line is a header, whatever the lines below it contain.
    """
    if is_parquet(path):
        pa.array(pd.PeriodIndex([], freq="M"))  # This registers pandas' types, or months would be read as integers.
        header, data = read_parquet(path, max_bytes, lambda name: _is_wanted(name, wanted))
        return Table(str(path), header, Table.of(str(path), data, wanted).columns)
    text = open_delimited(path, layouts, max_bytes, errors, may_be_a_list=may_be_a_list)
    data, lines = read_columns(path, text, max_bytes)
    return Table(str(path), text.header, Table.of(str(path), data, wanted).columns, lines, text.separator)


def read_headerless(path: Path, names: Sequence[str], separators: Sequence[str], max_bytes: int, fewest: int) -> Table:
    """Read text whose format fixes its columns, of which a line must have the first `fewest`.

    A further column, `rest`, holds whatever follows them on a line.
    """
    text = open_headerless(path, names, separators, max_bytes, fewest)
    columns, lines = read_row_by_row(text)
    return Table(str(path), text.header, dict(zip(map(column_key, text.header), columns, strict=True)), lines)


def _is_wanted(name: str, wanted: Collection[str] | None) -> bool:
    """A column with no name is a row number or a margin."""
    return bool(column_key(name)) if wanted is None else column_key(name) in map(column_key, wanted)
