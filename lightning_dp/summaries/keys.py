"""The keys that a report declares, and which of them a row belongs to.

Where a row goes depends on its own key and on the declared ones alone. A key that may be a declared one in another form
is neither guessed nor refused by itself, since that would give its row away. See `rows_to_count`.
"""

import contextlib
import functools
import math
import re
import unicodedata
from collections.abc import Sized
from typing import Any

import numpy as np

from lightning_dp.errors import PrivacyError
from lightning_dp.summaries.discrete_noise import DiscreteNoise
from lightning_dp.summaries.table_input import is_table, read_source
from lightning_dp.tables.cells import Column, text_of
from lightning_dp.tables.public_lists import PUBLIC_LIST_ADVICE, refuse_extract
from lightning_dp.tables.spellings import DATE, clear_day, date_layout, number_readings, plain_date, plain_id
from lightning_dp.tables.table import Table

MAX_KEYS = 1_000_000
UNDECLARED, _OTHER_FORM, _MISSING = -1, -2, -3
#: The check of the keys' form is at least this private, however large the report's ε.
_LARGEST_CHECK_EPSILON = 1.0
#: In scales of the check's noise. A sound table is refused less than once in a billion reports.
_CHECK_THRESHOLD = 20
_HEXADECIMAL = re.compile(r"0x[0-9a-f]{1,32}")
_STRAIGHT_MARKS = str.maketrans("‘’“”‐–—−", "''\"\"----")
_ROUNDED = re.compile(r"\d([.,]\d+)?e\+\d\d", re.IGNORECASE)
_DAY_AND_MONTH = re.compile(r"\d\d?[-/]\d\d?")  # A spreadsheet takes the range 1-10 for a date.
_DATE_AS_NUMBER = re.compile(r"\d{5,}([.,]\d+)?|0[.,]\d+")  # 45413 and 20240501 are days, and 0.375 is a time.
_TRUTH_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_GIVE_IN_FULL = "is missing, or was rounded to a form like 1.2E+17. Give the key in full."


class Keys:
    """Public keys, as text. A key matches as written or, failing that, in another case or as 7.0, 007 or 0x7 for 7."""

    def __init__(self, column: Column, table: Table | None = None) -> None:
        _check_count(column.source, column.cells)
        self.table = table
        rows, texts = column.distinct_texts()
        self.names: list[str] = texts.take(rows).to_pylist()
        column.refuse([not name or bool(_ROUNDED.fullmatch(name)) for name in self.names], _GIVE_IN_FULL)
        self._as_written: dict[str, int] = {}
        self._as_plain: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if (first := self._as_written.setdefault(name, index)) != index:
                problem = f"repeats {column.place(first)}. Declare each key once. {PUBLIC_LIST_ADVICE}"
                column.refuse(np.arange(index + 1) == index, problem)
            plain = _plain_key(name)
            self._as_plain[plain] = _OTHER_FORM if plain in self._as_plain else index

    @classmethod
    def read(cls, source: Any, key_column: str = "key", unit_column: str = "unit") -> "Keys":
        if not is_table(source):
            if isinstance(source, Sized):  # before a huge range is written out
                _check_count("keys", source)
            return cls(Column.of("keys", "keys", source))
        table = read_source(source, "keys", [key_column])
        refuse_extract(table, [key_column], [unit_column])
        return cls(table.column(key_column), table)

    def index(self, key: Any) -> int:
        if (index := self._find(text_of(key))) < 0:
            raise PrivacyError(f"{key!r} is not one of the declared keys.")
        return index

    def locate(self, column: Column) -> np.ndarray:
        """The index of each row's key, which is negative where it is not one of the declared keys."""
        rows, texts = column.distinct_texts()
        found = np.fromiter(map(self._find, texts.to_pylist()), np.int32, len(texts))[rows]
        column.refuse(found == _MISSING, "is missing. Give every row a key.")
        return found

    def _find(self, text: str) -> int:
        if text in self._as_written:
            return self._as_written[text]
        if not text:
            return _MISSING
        if (plain := _plain_key(text)) in self._as_plain:
            return self._as_plain[plain]
        if text.startswith("0x"):  # bytes, which is how SAS, HDF5 and older Parquet files hold text
            with contextlib.suppress(ValueError):
                return self._as_written.get(bytes.fromhex(text[2:]).decode().strip(), UNDECLARED)
        if self._is_unlike_date(plain):
            day = clear_day(plain)
            return self._as_plain.get(day, UNDECLARED) if day and date_layout(day) in self._layouts else _OTHER_FORM
        is_rewritten = _ROUNDED.fullmatch(plain) or not self._meanings.isdisjoint(_loose_meanings(plain))
        return _OTHER_FORM if is_rewritten else UNDECLARED

    def _is_unlike_date(self, plain: str) -> bool:
        may_be_a_date = _DAY_AND_MONTH.fullmatch(plain) or _DATE_AS_NUMBER.fullmatch(plain)
        is_date = DATE.fullmatch(plain) or (may_be_a_date and self._has_dates)
        return bool(is_date) and date_layout(plain) not in self._layouts

    @functools.cached_property
    def _meanings(self) -> set[float | str]:
        return {meaning for plain in self._as_plain for meaning in _loose_meanings(plain)}

    @functools.cached_property
    def _layouts(self) -> set[str]:
        return set(map(date_layout, self._as_plain))

    @functools.cached_property
    def _has_dates(self) -> bool:
        return any(DATE.fullmatch(plain) or _DAY_AND_MONTH.fullmatch(plain) for plain in self._as_plain)


def rows_to_count(column: Column, places: np.ndarray, units: np.ndarray, epsilon: float) -> np.ndarray:
    """A mask of the rows that enter the totals. Refuses a column in which many units have a key in another form.

    Their number is noised, so that no row decides the refusal. Those units are left out of the totals, so each unit
    enters either this check or the report, and the two together are still ε-DP (parallel composition).
    """
    in_doubt = np.zeros(len(units), bool)  # There are no more units than rows.
    in_doubt[units[places == _OTHER_FORM]] = True
    noise = DiscreteNoise.checked("laplace", min(epsilon, _LARGEST_CHECK_EPSILON), None, 1)
    if in_doubt.sum() + noise.sample(1)[0] > _CHECK_THRESHOLD / noise.epsilon:
        raise PrivacyError(
            f"{column.source}: many units have a `{column.name}` in another form than the declared keys, such as a "
            "date in another format, 1.50 for 1.5, TRUE for 1, or a rounded number. A spreadsheet may have rewritten "
            "either file. Write the keys of both alike, with dates as YYYY-MM-DD, or declare these keys as well."
        )
    return (places >= 0) & ~in_doubt[units]


def _check_count(source: str, keys: Sized) -> None:
    if not 0 < len(keys) <= MAX_KEYS:
        raise PrivacyError(f"{source} must declare between 1 and {MAX_KEYS:,} keys.")


def _loose_meanings(plain: str) -> set[float | str]:
    """What two keys share if one may be the other, rewritten. That is too little to match them: 1.10 may not be 1.1."""
    if plain in _TRUTH_VALUES:
        return {_TRUTH_VALUES[plain]}
    if plain.isascii() and plain.isdigit():
        return {int(plain) if len(plain) < 100 else plain}  # A float would join long keys that differ.
    numbers = {number for number in number_readings(plain) if math.isfinite(number)}
    if numbers:
        return {*numbers, *(round(number / 100, 12) for number in numbers if plain.endswith("%"))}
    return {re.sub(r"(?<=[^\W_])[ _./-]+(?=[^\W_])", " ", plain).lstrip("'")}


def _plain_key(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_STRAIGHT_MARKS).split())
    if DATE.fullmatch(text):
        return plain_date(text)
    return str(int(text, 16)) if _HEXADECIMAL.fullmatch(text) else plain_id(text)
