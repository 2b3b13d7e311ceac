"""What a report takes as a table: a DataFrame, an Arrow table, or a CSV or Parquet file."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lightning_dp.errors import PrivacyError, require_choice
from lightning_dp.tables.delimited import MissingHeaderError
from lightning_dp.tables.table import Table, read_table

MAX_BYTES = 2_000_000_000


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | pd.DataFrame | pa.Table)


def check_decimal(decimal: str | None, source: Any) -> None:
    require_choice("decimal", decimal, (None, ".", ","))
    if decimal == "," and not isinstance(source, str | os.PathLike):  # a mixed column's floats are read as their text
        raise PrivacyError('`decimal=","` is for files. Elsewhere, give the values as numbers.')


def read_source(source: Any, role: str, required: Collection[str], optional: Collection[str] = ()) -> Table:
    """The named columns of a file, or of a table in memory."""
    wanted = [*required, *optional]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        try:
            table = read_table(path, [required], MAX_BYTES, wanted=wanted, may_be_a_list=len(required) == 1)
        except MissingHeaderError:
            raise _lacks(str(path), required) from None  # That error quotes the first line, which may be a record.
    elif isinstance(source, pa.Table | pd.DataFrame | Mapping):
        table = Table.of(role, source, wanted)
    else:
        raise PrivacyError(f"`{role}` must be a DataFrame or the path of a file, but is a {type(source).__name__}.")
    if not all(name in table for name in required):
        raise _lacks(table.source, required)
    return table


def _lacks(place: str, required: Collection[str]) -> PrivacyError:
    return PrivacyError(
        f"{place} has no header with the columns ({', '.join(required)}). Name the columns so. A file must be Parquet, "
        "or CSV UTF-8 with commas, semicolons, tabs or bars between the columns."
    )
