"""Reads delimited text as people save it. Cells stay text, and every row is either returned or refused by line."""

import csv
import gzip
import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import RecipeError

MAX_BYTES = 200_000_000
MAX_LINES_ABOVE_HEADER = 100
SEPARATORS = ",;\t|"

Layouts = Collection[Collection[str]]
Record = tuple[int, list[str]]


class MissingHeaderError(RecipeError):
    """No line near the top of a file holds the columns that were asked for."""


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> RecipeError:
        return RecipeError(f"{self.path}, line {self.line}: {problem}")


def read_table(path: Path, layouts: Layouts, optional: Collection[str] = ()) -> Iterator[Row]:
    """Yield the rows below the first line that holds all the columns of one of `layouts`.

    A row's cells are those columns and any of `optional` that the table has, under the names given here. In the file,
    names may differ in letter case, spacing and punctuation.
    """
    # A byte that is not UTF-8 becomes a visible escape: harmless in a remark, and quoted if it spoils an id.
    records = read_records(path, layouts, MAX_BYTES, errors="backslashreplace")
    header_line, header = next(records)
    layout = next(layout for layout in layouts if _holds(header, layout))
    positions = _positions(Row(path, header_line, {}), header, [*layout, *optional])
    for line, cells in records:
        yield Row(path, line, {name: cells[index] for name, index in positions.items()})


def read_records(path: Path, layouts: Layouts, max_bytes: int, errors: str = "strict") -> Iterator[Record]:
    """Yield the header, then each row that is not blank, as its line and as many cells as the header has."""
    lines = _read_lines(path, max_bytes, errors)
    top = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    header_line, separator = _find_header(path, top, layouts)
    records = _records(path, itertools.chain(top[header_line - 1 :], lines), header_line, separator)
    _, header = next(records)
    if not any(_holds(header, layout) for layout in layouts):
        raise Row(path, header_line, {}).error("quotes join several names of the header. Remove the stray quotes.")
    yield header_line, header

    width = _width(header)
    for line, cells in records:
        if any(cells[len(header) :]):
            raise Row(path, line, {}).error(
                f"the row has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around a value that contains {separator!r}."
            )
        # Two stray quotes are valid CSV, and would hide the rows between them inside one cell.
        if any(part.count(separator) >= width - 1 for cell in cells if "\n" in cell for part in cell.split("\n")[1:]):
            raise Row(path, line, {}).error("a quote opens here and closes on a later row. Remove the stray quotes.")
        yield line, cells[: len(header)] + [""] * (len(header) - len(cells))


def column_key(name: str) -> str:
    """What is left of a name when letter case, spacing and punctuation are ignored."""
    return "".join(filter(str.isalnum, name.casefold()))


def check_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise RecipeError(f"{path} is too large: the limit for a table is {max_bytes / 1e6:,.0f} MB, unpacked.")


def _read_lines(path: Path, max_bytes: int, errors: str) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        check_size(path, path.stat().st_size, max_bytes)
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            size = 0
            while line := file.readline(max_bytes + 1):
                check_size(path, size := size + len(line), max_bytes)
                yield line
    except UnicodeDecodeError as error:
        raise RecipeError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise RecipeError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _find_header(path: Path, lines: list[str], layouts: Layouts) -> tuple[int, str]:
    """The header identifies the separator too, so nothing is guessed from the data rows."""
    one_column = not any(separator in line for line in lines for separator in SEPARATORS)
    widest_above = dict.fromkeys(SEPARATORS, 1)
    for (number, line), separator in itertools.product(enumerate(lines, start=1), SEPARATORS):
        names = [column_key(name) for name in line.split(separator)]
        # A lone name such as `fraud` may also be a title, or a value in a row. A header is wider than what is above it.
        stands_out = _width(names) > widest_above[separator] or one_column
        if any(_holds(names, layout) and (len(layout) > 1 or stands_out) for layout in layouts):
            return number, separator
        widest_above[separator] = max(widest_above[separator], _width(names))
    wanted = " or ".join(f"({', '.join(layout)})" for layout in layouts)
    found = f"It begins {text[:80]!r}." if (text := "".join(lines).strip()) else "It is empty."
    raise MissingHeaderError(
        f"{path} has no header with the columns {wanted}. {found} "
        "Save it as CSV UTF-8, with commas, semicolons, tabs or bars between the columns."
    )


def _records(path: Path, lines: Iterable[str], first_line: int, separator: str) -> Iterator[Record]:
    """Yield each record that is not blank, with the line that it starts on."""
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
    keys = [column_key(name) for name in header]
    for name in names:
        if keys.count(column_key(name)) > 1:
            raise where.error(f"more than one column is named `{name}`. Keep the right one.")
    return {name: keys.index(column_key(name)) for name in names if column_key(name) in keys}


def _holds(header: list[str], layout: Collection[str]) -> bool:
    return set(map(column_key, header)).issuperset(map(column_key, layout))


def _width(cells: list[str]) -> int:
    return max((index for index, cell in enumerate(cells, start=1) if cell), default=0)
