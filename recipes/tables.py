"""Reads the named cells of each row of a delimited text file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from lightning_dp.tables.records import Layouts, Row, holds, positions, read_records

MAX_BYTES = 200_000_000


def read_table(path: Path, layouts: Layouts, optional: Collection[str] = ()) -> Iterator[Row]:
    """Yield the rows below the first line that holds all the columns of one of `layouts`.

    A row's cells are those columns and any of `optional` that the table has, under the names given here. In the file,
    names may differ in letter case, spacing and punctuation.
    """
    # A byte that is not UTF-8 becomes a visible escape: harmless in a remark, and quoted if it spoils an id.
    records = read_records(path, layouts, MAX_BYTES, errors="backslashreplace")
    header_line, header = next(records)
    layout = next(layout for layout in layouts if holds(header, layout))
    places = positions(f"{path}, line {header_line}", header, [*layout, *optional])
    for line, cells in records:
        yield Row(path, line, {name: cells[index] for name, index in places.items()})
