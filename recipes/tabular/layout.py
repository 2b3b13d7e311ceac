"""Refuses a header that is really a row, and a row that is really a header or a total."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_dp.tables import Table, parse_numbers

from ..errors import RecipeError

#: Usual names of the label column that are usual labels too.
NAMES_OR_LABELS = ("y", "fraud", "fraudulent")
TOTAL = re.compile(r"((grand )?totals?|sum):?")


def refuse_row_as_header(table: Table, label: str, is_named: bool) -> None:
    """With no header, a first row labelled `y` would pass for one, and the checkpoint would keep its cells as names."""
    if table.lines is None or label not in NAMES_OR_LABELS:
        return
    has_numbers = not np.isnan(np.fmax(*parse_numbers(pa.array(table.header)))).all()
    if has_numbers or any(_equals_name(table, key).any() for key in table.columns.keys() - {label}):
        raise RecipeError(f"The header of {table.source} looks like a row. Give the columns names in words.")
    if label == "y" and not is_named and _equals_name(table, label).any():
        raise RecipeError(f"The first line of {table.source} may be a row. If it is the header, give `--data.label y`.")


def refuse_rows_of_nobody(table: Table) -> None:
    """Joining two files leaves a second header, and a spreadsheet adds a total. Either would pass for a record."""
    if table.lines is None or len(table.columns) < 2:
        return
    if (is_header := np.all([_equals_name(table, key) for key in table.columns], axis=0)).any():
        raise RecipeError(f"{table.source}, {table.place(int(is_header.argmax()))}: the header comes again. Remove it.")
    last = {key: cell for key, cells in table.columns.items() if (cell := cells[-1].as_py().lower())}
    key = next(iter(last), None)
    if key is None or not TOTAL.fullmatch(last.pop(key)):
        return
    is_unique = pc.sum(pc.equal(table.columns[key], table.columns[key][-1])).as_py() == 1
    if is_unique and last and not np.isnan(np.fmax(*parse_numbers(pa.array(list(last.values()))))).any():
        raise RecipeError(f"{table.source}, {table.place(len(table) - 1)}: the row is a total. Remove it.")


def _equals_name(table: Table, key: str) -> np.ndarray:
    return pc.equal(table.columns[key], table.names[key]).to_numpy()
