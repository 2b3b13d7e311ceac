"""Reads ratings. Their scale comes from the format or from an option, never from the values.

If it came from the values, one user's rating of 6 would change every other user's labels.
"""

import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_dp.tables.records import MissingHeaderError, Record, Row, column_key, read_records

from ..errors import RecipeError
from .files import ITEM_COLUMNS, MAX_BYTES, check_id, find_column, find_in, read_lines
from .scale import CLICKS

FILE_NAMES = ("ratings.dat", "ratings.csv", "u.data")
USER_COLUMNS = ("user", "user_id", "customer", "customer_id", "viewer", "viewer_id")
CLICK_COLUMNS = ("click", "clicked", "like", "liked")
RATING_COLUMNS = ("rating", "stars")
MOVIELENS_HEADER = ["userid", "movieid", "rating"]
CLICK_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NUMBER = re.compile(r"([0-9]*[.,])?[0-9]+([eE][+-]?[0-9]+)?")
IMDB_ID = re.compile(r"[0-9]{7,}")
SEPARATORS = ("::", "\t", ";", "|", ",")  # the comma last, as it may be a decimal one


@dataclass(frozen=True)
class Columns:
    """Names that the user chose. With none, the usual names are looked for."""

    user: str | None = None
    item: str | None = None
    feedback: str | None = None


@dataclass(frozen=True)
class Ratings:
    """One entry for each row of the file, with ids as they were written. A value is NaN where it was left blank."""

    users: pd.Categorical
    items: pd.Categorical
    values: np.ndarray
    top: float
    published_as: str | None = None


@dataclass(frozen=True)
class _Source:
    """Rows of user, item and rating, and what their format says of the scale."""

    rows: Iterable[Record]
    top: float | None
    published_as: str | None = None


def find_ratings(path: Path) -> Path:
    if not path.is_dir():
        return path
    if file := find_in(path, FILE_NAMES):
        return file
    raise RecipeError(f"{path} holds none of {', '.join(FILE_NAMES)}. Give the path of the ratings file itself.")


def read_ratings(path: Path, columns: Columns, top: float | None, to_predict: bool = False) -> Ratings:
    """`top` overrides the format's scale. In a file `to_predict`, ratings may be blank or absent."""
    _, first_line = next(read_lines(path), (0, ""))
    if "::" in first_line:
        source = _double_colon(path, check_ids=top is None)
    elif path.suffix.casefold() == ".data":
        source = _Source(_headerless(path), 5.0, "MovieLens")
    else:
        source = _table(path, columns, to_predict)

    if top is None and source.top is None:
        raise RecipeError(
            f"{path} does not say what its ratings are out of. Add --data.scale 5 (4 or more is a like), "
            "--data.scale 10 (8 or more), or --data.scale 1 for clicks."
        )
    if source.top == CLICKS and top not in (None, CLICKS):
        raise RecipeError(f"{path} has a column of clicks, but ratings out of {top:g} are expected.")
    if to_predict:
        origin = "The model was trained on that scale."
    elif top is None and source.published_as:
        origin = f"The file is laid out like {source.published_as}. For another scale, give its top with --data.scale."
    else:
        origin = "`data.scale` is the top of the scale, or 1 for clicks."
    return _collect(path, source, top or source.top or CLICKS, origin, to_predict)


def _double_colon(path: Path, check_ids: bool) -> _Source:
    """Two sets share this layout and file name. MovieTweetings' items are IMDb numbers, padded to seven digits."""
    rows = _headerless(path)
    first = next(rows)
    is_imdb = bool(IMDB_ID.fullmatch(first[1][1]))

    def alike() -> Iterator[Record]:
        for line, cells in itertools.chain([first], rows):
            if check_ids and bool(IMDB_ID.fullmatch(cells[1])) != is_imdb:
                raise Row(path, line, {}).error(
                    f"of the item ids {first[1][1]!r} and {cells[1]!r}, one looks like MovieTweetings (out of 10) and "
                    "one like MovieLens (out of 5). Add --data.scale 10 or --data.scale 5."
                )
            yield line, cells

    return _Source(alike(), 10.0, "MovieTweetings") if is_imdb else _Source(alike(), 5.0, "MovieLens")


def _headerless(path: Path) -> Iterator[Record]:
    for line, text in read_lines(path):
        separator = next((separator for separator in SEPARATORS if separator in text), None)
        cells = [cell.strip(' "') for cell in text.split(separator)]
        if len(cells) < 3 or any(cells[4:]):
            raise Row(path, line, {}).error(f"expected a user, an item, a rating and a time, but found {text[:80]!r}.")
        yield line, cells[:3]


def _table(path: Path, columns: Columns, to_predict: bool) -> _Source:
    def names(chosen: str | None, usual: Sequence[str]) -> Sequence[str]:
        return [chosen] if chosen else usual

    users, items = names(columns.user, USER_COLUMNS), names(columns.item, ITEM_COLUMNS)
    feedbacks = names(columns.feedback, RATING_COLUMNS + CLICK_COLUMNS)
    records = read_records(path, list(itertools.product(users, items)), MAX_BYTES)
    try:
        line, header = next(records)
    except MissingHeaderError as error:
        raise RecipeError(
            f"{path} has no header with a `{users[0]}` and an `{items[0]}` column. Save it as CSV UTF-8 with a "
            "header, and give other names with --data.user_column and --data.item_column."
        ) from error
    where = Row(path, line, {})
    positions = [
        find_column(where, header, candidates, f"Remove one, or train with --data.{role}_column.")
        for role, candidates in (("user", users), ("item", items), ("feedback", feedbacks))
    ]
    if positions[2] is None and not to_predict:
        raise where.error(f"no column is named {' or '.join(feedbacks)}. Give its name with --data.feedback_column.")

    rows = ((line, ["" if index is None else cells[index] for index in positions]) for line, cells in records)
    keys = [column_key(header[index]) for index in positions if index is not None]
    if keys == MOVIELENS_HEADER:
        return _Source(rows, 5.0, "MovieLens")
    return _Source(rows, CLICKS if keys[-1] in CLICK_COLUMNS else None)


def _collect(path: Path, source: _Source, top: float, origin: str, allow_blank: bool) -> Ratings:
    """Each distinct text is checked and stored once, so a row takes 24 bytes."""
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    meanings = {"": math.nan} if allow_blank else {}
    codes, values = array("q"), array("d")
    for line, (user, item, rating) in source.rows:
        for kind, text, seen in (("user", user, users), ("item", item, items)):
            if text not in seen:
                check_id(Row(path, line, {}), kind, text)
                seen[text] = len(seen)
            codes.append(seen[text])
        if rating not in meanings:
            meanings[rating] = _value(Row(path, line, {}), rating, top, origin)
        values.append(meanings[rating])
    if not values:
        raise RecipeError(f"{path} has no ratings.")
    return Ratings(
        pd.Categorical.from_codes(np.asarray(codes)[0::2], list(users)),
        pd.Categorical.from_codes(np.asarray(codes)[1::2], list(items)),
        np.asarray(values),
        top,
        source.published_as,
    )


def _value(where: Row, text: str, top: float, origin: str) -> float:
    value = float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
    if top == CLICKS:
        value = CLICK_VALUES.get(text.casefold(), value)
        if value not in (0, 1):
            raise where.error(f"the click is {text!r}, but must be 0 or 1, true or false, or yes or no. {origin}")
    elif not value <= top:
        raise where.error(f"the rating is {text!r}, but must be a number from 0 to {top:g}. {origin}")
    return value
