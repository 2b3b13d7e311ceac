"""Reads a whole table into Arrow columns. Delimited text stays text: no column's type is inferred from its cells."""

import codecs
import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from lightning_dp.tables.delimited import DelimitedFile, InputError, NumberedRow, check_size, opener

CELLS_AT_ONCE = 200_000
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # This is what `str.strip` removes.


def read_columns(path: Path, table: DelimitedFile, max_bytes: int) -> tuple[pa.Table, np.ndarray]:
    """The rows of `table` as columns of text, and the line of each. Both routes read any one row alike."""
    columns, lines = _read_at_once(path, table, max_bytes) or read_row_by_row(table.rows, len(table.header))
    return pa.table(columns, names=table.header), lines


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_parquet(path: Path, max_bytes: int, wanted: Callable[[str], bool]) -> tuple[list[str], pa.Table]:
    """The names of all the columns, and those of them that are wanted."""
    try:
        with pq.ParquetFile(path) as file:
            names = list(filter(wanted, file.schema_arrow.names))
            # A packed column can be tiny, so the size is that of its cells as numbers.
            check_size(path, 8 * file.metadata.num_rows * len(names), max_bytes)
            check_size(path, path.stat().st_size, max_bytes)
            return file.schema_arrow.names, file.read(names)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def read_row_by_row(rows: Iterator[NumberedRow], width: int) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    # Arrow holds a cell in a fifth of the memory that a Python string takes.
    while block := list(itertools.islice(rows, 1 + CELLS_AT_ONCE // width)):
        lines.extend(line for line, _ in block)
        for column, cells in zip(chunks, zip(*(cells for _, cells in block), strict=True), strict=True):
            column.append(pa.array(cells, pa.string()))
    return [pa.chunked_array(column, pa.string()) for column in chunks], np.array(lines, np.int64)


def _read_at_once(path: Path, table: DelimitedFile, max_bytes: int) -> tuple[list[pa.ChunkedArray], np.ndarray] | None:
    """Arrow's fast reader, where each line is one whole row. Otherwise None, since it cannot name a bad line."""
    if not path.is_file():  # A pipe cannot be read twice.
        return None
    names = [str(index) for index in range(len(table.header))]
    with contextlib.suppress(pa.ArrowInvalid, OSError, EOFError, zlib.error), opener(path)(path, "rb") as file:
        content = file.read(max_bytes + 1)
        check_size(path, len(content), max_bytes)
        if b'"' in content and not _has_plain_quotes(content, table.separator):
            return None
        columns = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=table.header_line - 1),
            pyarrow.csv.ParseOptions(delimiter=table.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ).columns
        columns = [pc.utf8_trim(column[1:], WHITESPACE) for column in columns]
        filled = np.any([pc.not_equal(column, "").to_numpy() for column in columns], axis=0)
        lines = table.header_line + 1 + np.flatnonzero(filled)
        return (columns if filled.all() else [column.filter(filled) for column in columns]), lines
    return None


def _has_plain_quotes(content: bytes, separator: str) -> bool:
    """Whether quotes only ever enclose a whole cell, on one line. Arrow and `csv` differ on any other use."""
    cell = rf'(?:[^"\r\n{separator}]*|"(?:[^"\r\n]|"")*")'
    text = pa.scalar(content.removeprefix(codecs.BOM_UTF8), pa.large_binary())
    return pc.match_substring_regex(text, rf"^{cell}(?:[\r\n{separator}]{cell})*$").as_py()
