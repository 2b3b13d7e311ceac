"""Reads tables as people save them, and the ids in them. No cell's meaning depends on another row."""

from lightning_dp.tables.cells import Column, parse_numbers
from lightning_dp.tables.delimited import InputError, MissingHeaderError, column_key
from lightning_dp.tables.ids import UnitCase, group_by_id, read_item_ids, read_units
from lightning_dp.tables.public_lists import PUBLIC_LIST_ADVICE, refuse_extract
from lightning_dp.tables.spellings import plain_id
from lightning_dp.tables.table import Table, TableRow, first_line, read_headerless, read_table
from lightning_dp.tables.unit_columns import find_unit_columns, likeliest_unit, refuse_unnamed_unit

__all__ = [
    "PUBLIC_LIST_ADVICE", "Column", "InputError", "MissingHeaderError", "Table", "TableRow", "UnitCase", "column_key",
    "find_unit_columns", "first_line", "group_by_id", "likeliest_unit", "parse_numbers", "plain_id", "read_headerless",
    "read_item_ids", "read_table", "read_units", "refuse_extract", "refuse_unnamed_unit",
]  # fmt: skip
