"""Keeps private rows out of a list that is published without noise, such as a report's keys or a catalogue."""

from collections.abc import Collection

from lightning_dp.tables.delimited import InputError, column_key
from lightning_dp.tables.table import Table

_DATAFRAME_INDEX = ("", "unnamed0", "indexlevel0")
#: The remedy for a list that seems to come from the data.
PUBLIC_LIST_ADVICE = "The list is published without noise: make it from a public source, without looking at the data."


def refuse_extract(
    listing: Table, expected: Collection[str], private: Collection[str], data_header: Collection[str] = ()
) -> None:
    """Refuse a list whose header shows it to be the data, or cut from it. No row of the data has a say in that.

    Args:
        listing: The list that was given as public.
        expected: The columns that such a list is there to give.
        private: Columns that only the data has, such as its units and its values.
        data_header: All the columns of the data. A list that adds only these to the expected ones was cut from it.
    """
    usual = {*_DATAFRAME_INDEX, *map(column_key, expected)}
    further = [name for name in listing.header if column_key(name) not in usual]
    telling = [name for name in further if column_key(name) in map(column_key, private)]
    if not telling and set(map(column_key, further)) <= set(map(column_key, data_header)):
        telling = further
    if telling:
        raise InputError(
            f"{listing.source} has a `{telling[0]}` column, so it is the data, or a part of it, and not a public "
            f"list. {PUBLIC_LIST_ADVICE} If it is public, remove that column."
        )
