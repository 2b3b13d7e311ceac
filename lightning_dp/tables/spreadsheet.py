"""Writes CSV in which text stays text."""

import re

import pandas as pd

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def as_csv(table: pd.DataFrame) -> str:
    """Ids, keys and file names come from whoever made the input, and a spreadsheet would run one that is a formula."""
    columns = (column if pd.api.types.is_numeric_dtype(column) else column.map(_as_text) for _, column in table.items())
    safe = pd.concat(columns, axis=1).rename(columns=_as_text)
    # Only the characters of the line ending are quoted, and a bare carriage return would start a new row.
    return safe.to_csv(index=False, lineterminator="\r\n").replace("\r\n", "\n")


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and FORMULA.match(cell) and not SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
