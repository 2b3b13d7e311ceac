"""Reads a public list of items, with their genres and years."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from lightning_dp.tables import (
    PUBLIC_LIST_ADVICE,
    Table,
    TableRow,
    plain_id,
    read_headerless,
    read_item_ids,
    read_table,
    refuse_extract,
)

from ..errors import RecipeError
from .files import ITEM_COLUMNS, MAX_BYTES, find_column, has_double_colons
from .ratings import USER_COLUMNS, Columns, Ratings

# Not MovieLens' movies.csv: a private export can have that layout too.
FILE_NAMES = ("movies.dat", "u.item")
YEAR = re.compile(r"([12][0-9]{3})(?:[.,]0+)?")
YEAR_IN_TITLE = re.compile(r"\(([12][0-9]{3})\)")
GENRE_COLUMNS = ("genres", "genre", "category")
CATALOGUE_COLUMNS = (*ITEM_COLUMNS, "title", *GENRE_COLUMNS, "year")


class ItemFacts(NamedTuple):
    """What a catalogue says of one item."""

    genres: frozenset[str]
    year: int | None


def read_public_catalogue(path: Path, ratings: Ratings, columns: Columns) -> dict[str, ItemFacts]:
    """The catalogue goes into the checkpoint as it is, so one that shows signs of coming from `ratings` is refused."""
    catalogue = read_catalogue(path, [*USER_COLUMNS, columns.user or "user"], ratings.header)
    if set(catalogue.values()) == {ItemFacts(frozenset(), None)}:
        pairs = pd.DataFrame({"item": ratings.items.map(plain_id, na_action=None), "person": ratings.people})
        raters = pairs.groupby("item", observed=True)["person"].nunique()
        if set(raters.index) == catalogue.keys() and raters.min() == 1:
            raise RecipeError(
                f"{path} lists exactly the items that were rated, down to one that a single user rated, and says "
                f"nothing about them. {PUBLIC_LIST_ADVICE} Or leave `data.catalogue` out, so that ids are hashed."
            )
    return catalogue


def read_catalogue(
    path: Path, user_columns: Collection[str] = USER_COLUMNS, ratings_header: Collection[str] = ()
) -> dict[str, ItemFacts]:
    if is_dat := has_double_colons(path):
        table = _double_colon(path)
    elif path.suffix.casefold() == ".item":
        table = _flags(path)
    else:
        table = read_table(path, [[name] for name in ITEM_COLUMNS], MAX_BYTES, errors="backslashreplace")
        refuse_extract(table, CATALOGUE_COLUMNS, user_columns, ratings_header)
    item, genres = (find_column(table, names, "Remove or rename one.") for names in (ITEM_COLUMNS, GENRE_COLUMNS))
    if item is None or not len(table):
        raise RecipeError(f"{path} lists no items.")
    read_item_ids(table.column(item))

    catalogue: dict[str, ItemFacts] = {}
    for row in table.rows([item, genres or "genres", "title", "year"]):
        names = (plain_id(name.strip()).casefold() for name in re.split("[|,;]", row.cells.get(genres or "", "")))
        entry = ItemFacts(
            frozenset(filter(None, names)), _year(row, row.cells.get("year", ""), row.cells.get("title", ""))
        )
        key = plain_id(row.cells[item])
        # A published movies.dat may hold a line twice. A table in which items come again is a log of who chose them.
        if key in catalogue and (catalogue[key] != entry or not is_dat):
            raise row.error(f"the item is listed above, as in a list of ratings. List it once. {PUBLIC_LIST_ADVICE}")
        catalogue[key] = entry
    return catalogue


def _double_colon(path: Path) -> Table:
    table = read_headerless(path, ["item", "title", "genres"], ["::"], MAX_BYTES, fewest=3)
    genres, rest = table.column("genres"), table.column("rest")
    genres.refuse(
        genres.matches("^[0-9.,]+$") | rest.matches("."),
        f"is a number or is not last, as in a list of ratings. Write `item::title::genres`. {PUBLIC_LIST_ADVICE}",
    )
    return table


def _flags(path: Path) -> Table:
    """In u.item, a 0 or a 1 for each genre follows five other fields."""
    table = read_headerless(path, ["item", "title", "released", "on video", "link"], ["|"], MAX_BYTES, fewest=5)
    flags = table.column("rest")
    table.refuse("rest", ~flags.matches(r"^[01]( *\| *[01])*$"), "Five fields and then genre flags are expected.")
    genres = [
        "|".join(str(genre) for genre, flag in enumerate(text.split("|")) if flag.strip() == "1")
        for text in flags.cells.to_pylist()
    ]
    columns = table.columns | {"genres": pa.chunked_array([genres], pa.string())}
    return Table(table.source, [*table.header, "genres"], columns, table.lines)


def _year(where: TableRow, cell: str, title: str) -> int | None:
    if not cell:
        return int(years[-1]) if (years := YEAR_IN_TITLE.findall(title)) else None
    if not (year := YEAR.fullmatch(cell)):
        raise where.error(f"the year is {cell!r}, but must have four digits or be blank.")
    return int(year[1])
