"""Reads a public list of items, with their genres and years."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_dp.tables.records import Record, Row, read_records
from lightning_dp.tables.spellings import plain_id

from ..errors import RecipeError
from .files import ITEM_COLUMNS, MAX_BYTES, check_id, find_column, read_lines

# Not MovieLens' movies.csv: a private export can have that layout too.
FILE_NAMES = ("movies.dat", "u.item")
YEAR = re.compile(r"([12][0-9]{3})(?:[.,]0+)?")
YEAR_IN_TITLE = re.compile(r"\(([12][0-9]{3})\)")
FIRST_GENRE_FLAG = 5  # in u.item, after the id, the title, two dates and a link


class Entry(NamedTuple):
    genres: frozenset[str]
    year: int | None


def read_catalogue(path: Path) -> dict[str, Entry]:
    _, first_line = next(read_lines(path), (0, ""))
    reader = _double_colon if "::" in first_line else _flags if path.suffix.casefold() == ".item" else _table
    catalogue: dict[str, Entry] = {}
    for line, (item, title, genres, year) in reader(path):
        where = Row(path, line, {})
        check_id(where, "item", item)
        names = frozenset(filter(None, (plain_id(genre.strip()).casefold() for genre in re.split("[|,;]", genres))))
        entry = Entry(names, _year(where, year, title))
        if catalogue.setdefault(plain_id(item), entry) != entry:
            raise where.error(f"item {item!r} is listed above with other genres or another year. Keep one row.")
    if not catalogue:
        raise RecipeError(f"{path} lists no items.")
    return catalogue


def _double_colon(path: Path) -> Iterator[Record]:
    for line, text in read_lines(path):
        if len(cells := [cell.strip() for cell in text.split("::")]) != 3:
            raise Row(path, line, {}).error(f"expected `item::title::genres`, but found {text[:80]!r}.")
        yield line, [*cells, ""]


def _flags(path: Path) -> Iterator[Record]:
    for line, text in read_lines(path):
        cells = [cell.strip() for cell in text.split("|")]
        if not (flags := cells[FIRST_GENRE_FLAG:]) or not {"0", "1"}.issuperset(flags):
            raise Row(path, line, {}).error(f"expected five fields and then genre flags, but found {text[:80]!r}.")
        yield line, [*cells[:2], "|".join(str(genre) for genre, flag in enumerate(flags) if flag == "1"), ""]


def _table(path: Path) -> Iterator[Record]:
    records = read_records(path, [[name] for name in ITEM_COLUMNS], MAX_BYTES, errors="backslashreplace")
    line, header = next(records)
    columns = (ITEM_COLUMNS, ["title"], ["genres", "genre", "category"], ["year"])
    positions = [find_column(Row(path, line, {}), header, names, "Remove or rename one.") for names in columns]
    for line, cells in records:
        yield line, ["" if index is None else cells[index] for index in positions]


def _year(where: Row, cell: str, title: str) -> int | None:
    if not cell:
        return int(years[-1]) if (years := YEAR_IN_TITLE.findall(title)) else None
    if not (year := YEAR.fullmatch(cell)):
        raise where.error(f"the year is {cell!r}, but must have four digits or be blank.")
    return int(year[1])
