"""The ways in which one number, or one id, gets written."""

import math
import re
import unicodedata

PLAIN_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?$"
POINT_MAY_GROUP = r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$"
GROUPED_NUMBER = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d+|(?=\.\d))(\.\d*)?(e[+-]?\d+)?", re.ASCII)
ORNAMENTS = re.compile(r"[$€£¥₹%\s]|(?<=\d)['’](?=\d{3})|\b(usd|eur|gbp|chf)\b|\)$")
NEGATIVE = re.compile(r"^[(−–](.+)|^(.+)-$")
SWAP_MARKS = str.maketrans(",.", ".,")
WHOLE_NUMBER = re.compile(r"(?:\+|(-))?([0-9]+)(?:[.,]0+)?")
# What exports write for no value, and what a spreadsheet leaves of a long number.
NOT_AN_ID = re.compile(r"|na|#?n/a|nan|null|none|\d([.,]\d+)?e\+\d+", re.IGNORECASE)


def number_readings(word: str) -> tuple[float, float]:
    """Its value if decimals follow a point, and if they follow a comma. NaN where it is not a number."""
    bare = NEGATIVE.sub(r"-\1\2", ORNAMENTS.sub("", word))
    point, comma = (
        float(spelling.replace(",", "")) if GROUPED_NUMBER.fullmatch(spelling) else math.nan
        for spelling in (bare, bare.translate(SWAP_MARKS))
    )
    return point, comma


def plain_id(text: str) -> str:
    """Spreadsheets turn 007 into 7, and pandas into 7.0. As three ids, one user would get three times the ε."""
    number = WHOLE_NUMBER.fullmatch(text)
    return (number[1] or "") + (number[2].lstrip("0") or "0") if number else unicodedata.normalize("NFC", text)
