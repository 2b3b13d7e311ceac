"""Reads ratings. Their scale comes from the format or from an option, never from the values.

If it came from the values, one user's rating of 6 would change every other user's labels.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_dp.tables import (
    MissingHeaderError,
    Table,
    UnitCase,
    column_key,
    read_headerless,
    read_item_ids,
    read_table,
    read_units,
)

from ..errors import RecipeError
from ..folders import find_one
from .files import ITEM_COLUMNS, MAX_BYTES, find_column, has_double_colons
from .scale import CLICKS

FILE_NAMES = ("ratings.dat", "ratings.csv", "u.data")
USER_COLUMNS = ("user", "user_id", "customer", "customer_id", "viewer", "viewer_id")
CLICK_COLUMNS = ("click", "clicked", "like", "liked")
RATING_COLUMNS = ("rating", "stars")
MOVIELENS_HEADER = ["userid", "movieid", "rating"]
CLICK_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NUMBER = re.compile(r"([0-9]*[.,])?[0-9]+([eE][+-]?[0-9]+)?")
IMDB_ID = "^[0-9]{7,}$"
SEPARATORS = ("::", "\t", ";", "|", ",")  # The comma is last, as it may be a decimal one.


@dataclass(frozen=True)
class Columns:
    """Names that the user chose, without which the usual ones are looked for, and how to read the users' ids."""

    user: str | None = None
    item: str | None = None
    feedback: str | None = None
    unit_case: UnitCase = None


@dataclass(frozen=True)
class Ratings:
    """One entry for each row of the file.

    Attributes:
        users: The ids as they were written.
        people: The same ids, with one spelling for each person.
        items: The ids as they were written.
        values: NaN where a rating was left blank.
        top: The highest rating of the scale.
        published_as: The published set whose layout the file has.
        header: The names of the file's columns.
    """

    users: pd.Categorical
    people: pd.Categorical
    items: pd.Categorical
    values: np.ndarray
    top: float
    published_as: str | None = None
    header: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _RatingsTable:
    """A table, the names of its columns, and what its format says of the scale."""

    table: Table
    top: float | None
    published_as: str | None = None
    user: str = "user"
    item: str = "item"
    feedback: str | None = "rating"


def find_ratings(path: Path) -> Path:
    if not path.is_dir():
        return path
    if file := find_one(path, "ratings file", lambda entry: entry.name.casefold() in FILE_NAMES):
        return file
    raise RecipeError(f"{path} holds none of {', '.join(FILE_NAMES)}. Give the path of the ratings file itself.")


def read_ratings(path: Path, columns: Columns, top: float | None, to_predict: bool = False) -> Ratings:
    """`top` overrides the format's scale. In a file `to_predict`, ratings may be blank or absent."""
    if has_double_colons(path):
        source = _double_colon(path, check_ids=top is None)
    elif path.suffix.casefold() == ".data":
        source = _RatingsTable(_headerless(path), 5.0, "MovieLens")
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
    if not len(table := source.table):
        raise RecipeError(f"{path} has no ratings.")
    top = top or source.top or CLICKS
    case = columns.unit_case or ("keep" if to_predict else None)  # No ε rests on who is who in a prediction.
    return Ratings(
        users=_categorical(*table.column(source.user).distinct_texts()),
        people=_categorical(*read_units(table.column(source.user), case)),
        items=_categorical(*read_item_ids(table.column(source.item))),
        values=_values(table, source.feedback, top, origin, allow_blank=to_predict),
        top=top,
        published_as=source.published_as,
        header=table.header,
    )


def _double_colon(path: Path, check_ids: bool) -> _RatingsTable:
    """Two sets share this layout and file name. MovieTweetings' items are IMDb numbers, padded to seven digits."""
    table = _headerless(path)
    is_imdb = table.column("item").matches(IMDB_ID)
    if check_ids:
        table.refuse(
            "item",
            is_imdb != is_imdb[0],
            "Of that id and the first, one looks like MovieTweetings (out of 10) and one like MovieLens (out of 5). "
            "Add --data.scale 10 or --data.scale 5.",
        )
    return _RatingsTable(table, 10.0, "MovieTweetings") if is_imdb[0] else _RatingsTable(table, 5.0, "MovieLens")


def _headerless(path: Path) -> Table:
    table = read_headerless(path, ["user", "item", "rating", "time"], SEPARATORS, MAX_BYTES, fewest=3)
    has_more = table.column("rest").matches(r'[^\s,;|:"]')
    table.column("rest").refuse(has_more, "is not empty. Only a user, an item, a rating and a time are expected.")
    return table


def _table(path: Path, columns: Columns, to_predict: bool) -> _RatingsTable:
    def names(chosen: str | None, usual: Sequence[str]) -> Sequence[str]:
        return [chosen] if chosen else usual

    users, items = names(columns.user, USER_COLUMNS), names(columns.item, ITEM_COLUMNS)
    feedbacks = names(columns.feedback, RATING_COLUMNS + CLICK_COLUMNS)
    no_header = RecipeError(
        f"{path} has no header with a `{users[0]}` and an `{items[0]}` column. Save it as CSV UTF-8 with a header, "
        "and give other names with --data.user_column and --data.item_column."
    )
    try:
        table = read_table(path, list(itertools.product(users, items)), MAX_BYTES, wanted=[*users, *items, *feedbacks])
    except MissingHeaderError as error:
        raise no_header from error
    user, item, feedback = (
        find_column(table, candidates, f"Remove one, or train with --data.{role}_column.")
        for role, candidates in (("user", users), ("item", items), ("feedback", feedbacks))
    )
    if user is None or item is None:
        raise no_header
    if feedback is None and not to_predict:
        raise RecipeError(f"{path} has no column {' or '.join(feedbacks)}. Give its name with --data.feedback_column.")

    keys = [column_key(name or "") for name in (user, item, feedback)]
    if keys == MOVIELENS_HEADER:
        return _RatingsTable(table, 5.0, "MovieLens", user, item, feedback)
    return _RatingsTable(table, CLICKS if keys[-1] in CLICK_COLUMNS else None, None, user, item, feedback)


def _categorical(rows: np.ndarray, texts: pa.Array) -> pd.Categorical:
    distinct = texts.dictionary_encode()
    return pd.Categorical.from_codes(distinct.indices.to_numpy()[rows], distinct.dictionary.to_pylist())


def _values(table: Table, name: str | None, top: float, origin: str, allow_blank: bool) -> np.ndarray:
    """Each distinct text is read once."""
    if name is None:
        return np.full(len(table), math.nan)
    rows, texts = table.column(name).distinct_texts()
    values = np.array([_value(text, top) for text in texts.to_pylist()])
    if top == CLICKS:
        is_valid, expected = np.isin(values, (0, 1)), "A click must be 0 or 1, true or false, or yes or no."
    else:
        is_valid, expected = values <= top, f"A rating must be a number from 0 to {top:g}."
    if allow_blank:
        is_valid |= np.array(texts) == ""
    table.refuse(name, ~is_valid[rows], f"{expected} {origin}")
    return values[rows]


def _value(text: str, top: float) -> float:
    if top == CLICKS and text.casefold() in CLICK_VALUES:
        return CLICK_VALUES[text.casefold()]
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
