"""Reads delimited text as people save it. Cells stay text, and every row is either returned or refused by line."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import RecipeError

MAX_BYTES = 200_000_000
MAX_LINES_ABOVE_HEADER = 100
SEPARATORS = ",;\t|"


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> RecipeError:
        return RecipeError(f"{self.path}, line {self.line}: {problem}")


def read_table(path: Path, layouts: Collection[Collection[str]], optional: Collection[str] = ()) -> Iterator[Row]:
    """Yield the rows below the first line that holds all the columns of one of `layouts`.

    A row's cells are those columns and any of `optional` that the table has, under the names given here. In the file,
    names may differ in letter case, spacing and punctuation.
    """
    text = _read_text(path)
    header_line, separator, layout = _find_header(path, text, layouts)
    records = _records(path, text, header_line, separator)
    _, header = next(records)
    positions = _positions(Row(path, header_line, {}), header, [*layout, *optional])
    width = max(index for index, name in enumerate(header, start=1) if name)

    for line, cells in records:
        cells += [""] * (width - len(cells))
        row = Row(path, line, {name: cells[index] for name, index in positions.items()})
        if any(cells[len(header) :]):
            raise row.error(
                f"the row has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around a value that contains {separator!r}."
            )
        # Two stray quotes are valid CSV, and would hide the rows between them inside one cell.
        if any(part.count(separator) >= width - 1 for cell in cells for part in cell.split("\n")[1:]):
            raise row.error("a quote opens here and closes on a later row. Remove the stray quotes.")
        yield row


def _read_text(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise RecipeError(
                f"{path} has {size / 1e6:,.0f} MB, and the limit for a table is {MAX_BYTES / 1e6:.0f} MB."
            )
        # A byte that is not UTF-8 becomes a visible escape: harmless in a remark, and quoted if it spoils an id.
        return path.read_text(encoding="utf-8-sig", errors="backslashreplace")
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from error


def _find_header(path: Path, text: str, layouts: Collection[Collection[str]]) -> tuple[int, str, Collection[str]]:
    """The header identifies the separator too, so nothing is guessed from the data rows."""
    lines = list(itertools.islice(io.StringIO(text), MAX_LINES_ABOVE_HEADER + 1))
    for (number, line), separator in itertools.product(enumerate(lines, start=1), SEPARATORS):
        names = {_key(name) for name in line.split(separator)}
        for layout in layouts:
            if names.issuperset(map(_key, layout)):
                return number, separator, layout
    wanted = " or ".join(f"({', '.join(layout)})" for layout in layouts)
    found = f"It begins {text.strip()[:80]!r}." if text.strip() else "It is empty."
    raise RecipeError(
        f"{path} has no header with the columns {wanted}. {found} "
        "Save it as CSV UTF-8, with commas, semicolons, tabs or bars between the columns."
    )


def _records(path: Path, text: str, first_line: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not blank, with the line that it starts on."""
    lines = itertools.islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise Row(path, line, {}).error(f"the row is not valid CSV ({error}). Look for a stray quote.") from error


def _positions(where: Row, header: list[str], names: Collection[str]) -> dict[str, int]:
    keys = [_key(name) for name in header]
    for name in names:
        if keys.count(_key(name)) > 1:
            raise where.error(f"more than one column is named `{name}`. Keep the right one.")
    return {name: keys.index(_key(name)) for name in names if _key(name) in keys}


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
