"""The ways in which one number, or one id, gets written."""

import contextlib
import datetime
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
IN_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+")
INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")  # Copying from a page, or joining files, leaves these.
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|(19|20)\d\d[-/]\d\d?|\d\d?[-/](19|20)\d\d"
    rf"|\d\d?\.?[- /]?{_MONTH}([- /]?(\d\d){{1,2}})?|{_MONTH}[- /](\d\d?,? )?(\d\d?|\d{{4}})"
)
_TIME = r"\d\d?:\d\d[-+:.\d]*( ?(am|pm|z|utc))?"
#: A day, a month, a time of day, or a day with its time.
DATE = re.compile(rf"({_DAY})([ t]{_TIME})?|{_TIME}", re.ASCII | re.IGNORECASE)
_CLEAR_DAY_FORMATS = ("%Y%m%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_SPREADSHEET_DAY_ZERO = datetime.date(1899, 12, 30)


def number_readings(word: str) -> tuple[float, float]:
    """Its value if decimals follow a point, and if they follow a comma. NaN where it is not a number."""
    bare = NEGATIVE.sub(r"-\1\2", ORNAMENTS.sub("", word))
    point, comma = (
        float(spelling.replace(",", "")) if GROUPED_NUMBER.fullmatch(spelling) else math.nan
        for spelling in (bare, bare.translate(SWAP_MARKS))
    )
    return point, comma


def plain_id(text: str) -> str:
    """One spelling for 007, 7 and 7.0, which spreadsheets and pandas make of one id."""
    text = INVISIBLE.sub("", text)
    digits = unicodedata.normalize("NFKC", text)
    number = WHOLE_NUMBER.fullmatch(digits.replace(",", "") if IN_THOUSANDS.fullmatch(digits) else digits)
    return (number[1] or "") + (number[2].lstrip("0") or "0") if number else unicodedata.normalize("NFC", text)


def plain_date(date: str) -> str:
    """One spelling for 2024-05-01, 2024/5/1 and 2024-05-01 00:00, and one for 9:00 and 09:00:00.

    Whether day or month comes first is not guessed.
    """
    date = re.sub(r"(?<=\d)t(?=\d)", " ", date.lower())
    date = re.sub(r" 0?0:00(:00(\.0+)?)?(z|\+00:?00)?$", "", date)
    date = re.sub(r"(?<=\d:\d\d):00$", "", date)
    return re.sub(r"(?<![\d:])0(?=\d\b)", "", re.sub("[/.]", "-", date))


def clear_day(text: str) -> str | None:
    """The plain date for 45413, 20240501 or 1-May-24. None where day and month could be swapped, as in 5/1/2024."""
    if re.fullmatch("[0-9]{5}", text):
        return plain_date(str(_SPREADSHEET_DAY_ZERO + datetime.timedelta(int(text))))
    if re.fullmatch("(19|20)[0-9]{6}|.*[a-z].*", text):
        for layout in _CLEAR_DAY_FORMATS:
            with contextlib.suppress(ValueError):
                return plain_date(str(datetime.datetime.strptime(text, layout).date()))
    return None


def date_layout(date: str) -> str:
    """What two plain dates share if they can be compared."""
    return re.sub("[a-z]+", "a", re.sub(r"\d+", lambda digits: "9" * max(2, len(digits[0])), date))
