"""Finds named columns in a DataFrame, an Arrow table, or a CSV or Parquet file."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lightning_dp.errors import PrivacyError, require_choice
from lightning_dp.summaries.cells import Column, as_arrow
from lightning_dp.tables.columns import PARQUET_SUFFIXES, read_columns, read_parquet
from lightning_dp.tables.records import MissingHeaderError, column_key, open_delimited, positions

MAX_BYTES = 2_000_000_000


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | pd.DataFrame | pa.Table)


def check_decimal(decimal: str | None, source: Any) -> None:
    require_choice("decimal", decimal, (None, ".", ","))
    if decimal == "," and not isinstance(source, str | os.PathLike):  # a mixed column's floats are read as their text
        raise PrivacyError('`decimal=","` is for files. Elsewhere, give the values as numbers.')


def read_source(source: Any, role: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Column]:
    """The columns under the names given here. In the source, names may differ in case, spacing and punctuation."""
    wanted = [*required, *optional]
    place, table, lines, separator = role, source, None, ""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        place = str(path)
        if path.suffix.lower() in PARQUET_SUFFIXES:
            pa.array(pd.PeriodIndex([], freq="M"))  # registers pandas' types, or months would be read as integers
            table = read_parquet(path, MAX_BYTES, lambda name: column_key(name) in map(column_key, wanted))
        else:
            try:
                delimited = open_delimited(path, [required], MAX_BYTES, may_be_a_list=len(required) == 1)
            except MissingHeaderError:
                raise _lacks(place, required) from None  # that error quotes the first line, which may be a record
            table, lines = read_columns(path, delimited, MAX_BYTES)
            separator = delimited.separator

    if isinstance(table, pa.Table):
        named = list(zip(table.column_names, table.columns, strict=True))
    elif isinstance(table, pd.DataFrame | Mapping):
        named = [(str(name), values) for name, values in table.items()]
    else:
        raise PrivacyError(f"`{role}` must be a DataFrame or the path of a file, but is a {type(source).__name__}.")
    found = positions(place, [name for name, _ in named], wanted)
    if not found.keys() >= set(required):
        raise _lacks(place, required)
    columns = {
        name: Column(place, name, as_arrow(name, named[index][1]), lines, separator) for name, index in found.items()
    }
    if len({len(column.cells) for column in columns.values()}) > 1:
        raise PrivacyError(f"The columns of `{role}` differ in length.")
    return columns


def _lacks(place: str, required: Collection[str]) -> PrivacyError:
    return PrivacyError(
        f"{place} has no header with the columns ({', '.join(required)}). Name the columns so. A file must be Parquet, "
        "or CSV UTF-8 with commas, semicolons, tabs or bars between the columns."
    )
