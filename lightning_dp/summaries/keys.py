"""The keys that a report declares, and which of them a row belongs to."""

import contextlib
import re
import unicodedata
from collections.abc import Sized
from typing import Any

import numpy as np

from lightning_dp.errors import PrivacyError
from lightning_dp.summaries.cells import Column, distinct_texts, text_of
from lightning_dp.summaries.sources import is_table, read_source
from lightning_dp.tables.spellings import DATE, date_layout, plain_date, plain_id

MAX_KEYS = 1_000_000
UNDECLARED, _AMBIGUOUS, _DAMAGED, _UNLIKE_DATE = -1, -2, -3, -4
_HEXADECIMAL = re.compile(r"0x[0-9a-f]{1,32}")
_STRAIGHT_MARKS = str.maketrans("‘’“”‐–—−", "''\"\"----")
_MISSING_OR_ROUNDED = re.compile(r"|\d([.,]\d+)?e\+\d\d", re.IGNORECASE)
_GIVE_IN_FULL = "is missing, or was rounded to a form like 1.2E+17. Give the key in full."


class Keys:
    """Public keys, as text. A key matches as written or, failing that, in another case or as 7.0, 007 or 0x7 for 7."""

    def __init__(self, column: Column) -> None:
        _check_count(column.source, column.cells)
        rows, texts = distinct_texts(column)
        self.names: list[str] = texts.take(rows).to_pylist()
        column.refuse([bool(_MISSING_OR_ROUNDED.fullmatch(name)) for name in self.names], _GIVE_IN_FULL)
        self._as_written: dict[str, int] = {}
        self._as_plain: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if (first := self._as_written.setdefault(name, index)) != index:
                column.refuse(np.arange(index + 1) == index, f"repeats {column.place(first)}. Declare each key once.")
            plain = _plain_key(name)
            self._as_plain[plain] = _AMBIGUOUS if plain in self._as_plain else index
        self._date_layouts = {date_layout(plain) for plain in self._as_plain if DATE.fullmatch(plain)}

    @classmethod
    def read(cls, source: Any, key_column: str = "key", unit_column: str = "unit") -> "Keys":
        if not is_table(source):
            if isinstance(source, Sized):  # before a huge range is written out
                _check_count("keys", source)
            return cls(Column.of("keys", "keys", source))
        columns = read_source(source, "keys", [key_column], [unit_column])
        if unit_column in columns:
            raise PrivacyError(
                f"{columns[key_column].source} has a `{unit_column}` column, so it is the data and not a list of keys. "
                "Keys are published without noise: write down those that you ask about, without looking at the data."
            )
        return cls(columns[key_column])

    def index(self, key: Any) -> int:
        if (index := self._find(text_of(key))) < 0:
            raise PrivacyError(f"{key!r} is not one of the declared keys.")
        return index

    def locate(self, column: Column) -> np.ndarray:
        """The index of each row's key, or `UNDECLARED`."""
        rows, texts = distinct_texts(column)
        found = np.fromiter(map(self._find, texts.to_pylist()), np.int32, len(texts))[rows]
        column.refuse(found == _DAMAGED, _GIVE_IN_FULL)
        column.refuse(found == _AMBIGUOUS, "could mean several of the declared keys. Write it as one of them.")
        column.refuse(
            found == _UNLIKE_DATE,
            "is a date in another format than the declared keys, so it would match none. A spreadsheet may have "
            "rewritten either file. Write the dates of both as YYYY-MM-DD.",
        )
        return found

    def _find(self, text: str) -> int:
        if text in self._as_written:
            return self._as_written[text]
        if _MISSING_OR_ROUNDED.fullmatch(text):
            return _DAMAGED
        if (plain := _plain_key(text)) in self._as_plain:
            return self._as_plain[plain]
        if self._date_layouts and DATE.fullmatch(plain) and date_layout(plain) not in self._date_layouts:
            return _UNLIKE_DATE
        if text.startswith("0x"):  # bytes, which is how SAS, HDF5 and older Parquet files hold text
            with contextlib.suppress(ValueError):
                return self._as_written.get(bytes.fromhex(text[2:]).decode().strip(), UNDECLARED)
        return UNDECLARED


def _check_count(source: str, keys: Sized) -> None:
    if not 0 < len(keys) <= MAX_KEYS:
        raise PrivacyError(f"{source} must declare between 1 and {MAX_KEYS:,} keys.")


def _plain_key(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_STRAIGHT_MARKS).split())
    if DATE.fullmatch(text):
        return plain_date(text)
    return str(int(text, 16)) if _HEXADECIMAL.fullmatch(text) else plain_id(text)
