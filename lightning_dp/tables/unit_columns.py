"""Finds the column that says whose each row is, and refuses to assume that a table has none."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from lightning_dp.tables.cells import Column, matches
from lightning_dp.tables.delimited import InputError
from lightning_dp.tables.spellings import DATE
from lightning_dp.tables.table import Table

#: How a column's name begins, and what a report calls that unit. People come before what they own, since one customer
#: may have several cards.
UNIT_NAMES = {
    "customer": "customer",
    "cust": "customer",
    "client": "client",
    "user": "user",
    "patient": "patient",
    "mrn": "patient",
    "medicalrecord": "patient",
    "nhs": "patient",
    "subject": "subject",
    "participant": "participant",
    "person": "person",
    "ssn": "person",
    "cardholder": "cardholder",
    "member": "member",
    "account": "account",
    "card": "card",
    "cc": "card",
}
# Several people may share one of these, and are still protected by their own ids.
_POSSESSIONS = ("account", "card")
_ENDINGS = ("id", "number", "num", "no", "")
# With no ending, these as often name a category, such as the kind of card.
_AMBIGUOUS_NAMES = ("account", "card", "cc", "member", "nhs", "subject")

# These words only decide whether the user is asked. They never choose a unit.
_ID_WORD = re.compile("id|uid|uuid|guid|pid|key|ref|hash|token|email|phone|name|subject")
_QUANTITY_WORD = re.compile(
    "age|amount|amt|balance|count|date|days?|hours?|income|minutes|price|score|seconds|step|time|timestamp|total|years?"
    "|dose|duration|height|length|pressure|rate|size|weight"
)
_FEWEST_PEOPLE = 20


def find_unit_columns(table: Table) -> dict[str, str]:
    """The `column_key`s that identify a person, likeliest first, each with the word for that person."""
    found = {start + ending: word for start, word in UNIT_NAMES.items() for ending in _ENDINGS}
    return {key: word for key, word in found.items() if key in table.columns and key not in _AMBIGUOUS_NAMES}


def likeliest_unit(table: Table, people: Mapping[str, str]) -> str | None:
    """The first of `find_unit_columns`, unless protecting it would leave the people of another column unprotected."""
    if not people:
        return None
    first, *others = people
    for key in (key for key in others if people[key] not in _POSSESSIONS):
        pairs = pa.table({"first": table.columns[first], "other": table.columns[key]}).to_pandas().drop_duplicates()
        if pairs["other"][pairs["other"] != ""].dropna().duplicated().any():
            raise InputError(
                f"{table.source}: both `{table.names[first]}` and `{table.names[key]}` name people, and ε can protect "
                "only one of them. Choose with `--data.unit COLUMN`."
            )
    return first


def refuse_unnamed_unit(table: Table, known: Collection[str] = (), ids: Collection[str] = ()) -> None:
    """For a table that would get ε for each row by default. Refuses it if a column repeats as a person's id would.

    The rows can only cause a refusal here. They never choose the unit, or one row could change it for all the others.

    Args:
        table: The data.
        known: The `column_key`s that have another meaning, such as the label.
        ids: Those that the caller knows to be ids.
    """
    suspects = [
        name
        for key, name in table.names.items()
        if key not in known and _may_repeat_an_id(Column(table.source, name, table.columns[key]), is_id=key in ids)
    ]
    if not suspects:
        return
    # All are named: someone who is shown only a laboratory value would answer `row`, and never hear of the real id.
    name, *others = sorted(suspects, key=lambda name: "id" not in _words(name))
    further = f" So may {', '.join(f'`{other}`' for other in others)}." if others else ""
    raise InputError(
        f"{table.source}: `{name}` repeats, and may be the id of a person or a record.{further} Someone with k rows "
        "would get about k times the reported ε. To protect all the rows that share an id, name its column, as in "
        f"`--data.unit {_as_argument(name)}`. If there is no such id, or ε for each row is enough, give "
        "`--data.unit row`."
    )


def _as_argument(name: str) -> str:
    """A column is found whatever its punctuation, so this needs no quotes in a shell."""
    return re.sub(r"\W+", "_", name).strip("_")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _may_repeat_an_id(column: Column, is_id: bool) -> bool:
    """Whether cells repeat in a column that is named like an id, or has more values than a category would."""
    words = _words(column.name)
    is_named_as_id = is_id or any(map(_ID_WORD.fullmatch, words[-1:]))
    if pa.types.is_nested(column.cells.type) or (not is_named_as_id and any(map(_QUANTITY_WORD.fullmatch, words))):
        return False
    rows, texts = column.distinct_texts(allow_rounded=True)
    is_filled = ~matches(texts, "(?i)^(|na|n/a|nan|null)$")
    texts, counts = texts.filter(is_filled), np.bincount(rows, minlength=len(texts))[is_filled]
    if counts.max(initial=0) < 2:
        return False
    if is_named_as_id:
        return True
    if len(counts) < max(_FEWEST_PEOPLE, math.sqrt(counts.sum())) or 2 * counts.max() > counts.sum():
        return False
    if matches(texts, r"^[0-9]+([.,]0+)?$").all():
        return counts.mean() >= 2  # Whole quantities also repeat now and then.
    is_quantity = matches(texts, rf"(?i)^({DATE.pattern}|[^\pL0-9]*[0-9,' ]*[.,]?[0-9]+(e[+-]?[0-9]+)?[^\pL0-9]*)$")
    return bool(is_quantity.mean() < 0.5)
