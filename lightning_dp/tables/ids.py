"""The one rule for who is one person, for `PrivacyUnits`, summaries and the recipes.

A mistake either way weakens ε. One person under two ids is clipped twice. Where two people share an id, either can
turn their joint contribution around, which moves a sum by twice the bound. So spellings that can only mean one id are
joined, and whatever is in doubt is refused. A refusal names the row, and never quotes an id.
"""

import itertools
import re
import unicodedata
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_dp.errors import require_choice
from lightning_dp.tables.cells import Column, matches
from lightning_dp.tables.spellings import INVISIBLE, plain_id

#: Whether ids that differ only in letter case are one person or two. With neither, such ids are refused.
UnitCase = Literal["ignore", "keep"] | None

# What exports write for no value, and what spreadsheets write, in any language, for a formula that failed.
_MISSING = r"|na|<na>|n/a|nan|(?-i:NaT)|null|none|\\n|#+|#\S*[!?]|#\pL[/.]\pL|#nv|#getting_data|err:[0-9]{3}"
# What people and programs put where they do not know whose row it is.
_UNKNOWN_OWNER = r"[-–—.?]+|-?inf|n\.a\.|\(null\)|\(blank\)|unknown|undefined|missing"
# A long number in scientific notation, or written out from a float that cannot hold it.
_ROUNDED = r"-?[0-9]([.,][0-9]+e\+?|e\+)[0-9]+|-?[1-9][0-9]{16,}[.,]0+"

_IS_MISSING = "is missing: it is blank, a placeholder, or an error value such as #N/A. Give every row its id."
_EXPORT_AGAIN = "Export the ids again from their source, in full and as text."
_IS_ROUNDED = f"is rounded, to a form like 1.2E+17. {_EXPORT_AGAIN}"

_SPREADSHEET_DIGITS = 15
_SUSPICIOUS_ZEROS = 6  # Six given digits of real ids are all zero once in a million times.

_MAY_HAVE_A_PLAINER_SPELLING = r"^[+'=-]|'$|[.,]0+$|[,' -][0-9]{3,4}$|\s\s|[^ -~]"
_KEPT_AS_TEXT = re.compile(r"""^="(.*)"$|^'+|'+$""")
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}([ '’][0-9]{3})+|[0-9]{4}([ -][0-9]{4}){3}")


def read_units(column: Column, case: UnitCase = None) -> tuple[np.ndarray, pa.Array]:
    """The index of each row's unit, in order of first appearance, and the units' ids in their plainest spelling.

    An id's plainest spelling depends on that id alone, so no row can change who owns another.
    """
    require_choice("unit_case", case, (None, "ignore", "keep"))
    rows, written = column.distinct_texts()
    texts = _plainest(written)
    column.refuse(matches(texts, f"(?i)^({_MISSING}|{_UNKNOWN_OWNER})$")[rows], _IS_MISSING)
    column.refuse(matches(written, f"(?i)^({_ROUNDED})$")[rows], _IS_ROUNDED)
    _refuse_zeroed_digits(column, rows, texts)
    ids = (_without_case(texts) if case == "ignore" else texts).dictionary_encode()
    units = ids.indices.to_numpy()[rows]
    if case is None:
        _refuse_two_cases(column, units, ids.dictionary)
    return units, ids.dictionary


def number_ids(ids: Any, case: UnitCase) -> tuple[np.ndarray, np.ndarray]:
    """As `read_units`, for a list or an array of ids, which may be tuples, but with a digest in place of each id."""
    if not len(ids) or not all(isinstance(value, tuple) for value in ids):
        units, texts = read_units(Column.of("", "ids", ids, place="ids[{}]".format), case)
        return units, pd.util.hash_array(texts.to_numpy(zero_copy_only=False), categorize=False)
    # An id of several parts, such as a clinic and its patient number, is the same where every part is.
    parts = [number_ids(part, case) for part in itertools.zip_longest(*ids)]
    wholes = zip(*(digests[units].tolist() for units, digests in parts), strict=True)
    numbers: dict[tuple[int, ...], int] = {}
    units = np.array([numbers.setdefault(whole, len(numbers)) for whole in wholes])
    return units, np.array([hash(whole) for whole in numbers]).view(np.uint64)


def group_by_id(column: Column) -> tuple[np.ndarray, pa.Array]:
    """As `read_units`, where no ε rests on the ids, as in a split. Letter case is ignored, and nothing is refused."""
    rows, texts = column.distinct_texts(allow_rounded=True)
    ids = _without_case(_plainest(texts)).dictionary_encode()
    return ids.indices.to_numpy()[rows], ids.dictionary


def read_item_ids(column: Column) -> tuple[np.ndarray, pa.Array]:
    """As `Column.distinct_texts`, for the ids of things. One that is missing or was rounded is refused."""
    rows, texts = column.distinct_texts()
    column.refuse(matches(texts, f"(?i)^({_MISSING})$")[rows], _IS_MISSING)
    column.refuse(matches(texts, f"(?i)^({_ROUNDED})$")[rows], _IS_ROUNDED)
    return rows, texts


def _plainest(texts: pa.Array) -> pa.Array:
    """Arrow takes the zeros off plain numbers. Python is far slower, and sees only the ids that may need it."""
    if (padded := matches(texts, "^0+[0-9]+$")).any():
        texts = pc.if_else(padded, pc.utf8_lpad(pc.utf8_ltrim(texts, "0"), 1, "0"), texts)
    unusual = matches(texts, _MAY_HAVE_A_PLAINER_SPELLING)
    plain = [_plainest_spelling(text) for text in texts.filter(unusual).to_pylist()]
    return pc.replace_with_mask(texts, pa.array(unusual), pa.array(plain, texts.type))


def _plainest_spelling(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", INVISIBLE.sub("", text)).split())
    text = _KEPT_AS_TEXT.sub(r"\1", text).strip()
    return plain_id(re.sub("[^0-9]", "", text) if _GROUPED_DIGITS.fullmatch(text) else text)


def _without_case(texts: pa.Array) -> pa.Array:
    """Going through capitals also joins letters that have two small forms, such as σ and ς."""
    return pc.utf8_lower(pc.utf8_upper(texts))


def _refuse_zeroed_digits(column: Column, rows: np.ndarray, texts: pa.Array) -> None:
    """A spreadsheet that shows a long number in full has still put zeros after its 15th digit."""
    excess = pc.binary_length(texts).to_numpy() - _SPREADSHEET_DIGITS
    is_long = (excess > 0) & pc.ascii_is_decimal(texts).to_numpy(zero_copy_only=False)
    endings = pc.utf8_slice_codeunits(texts.filter(is_long), _SPREADSHEET_DIGITS)
    if excess[is_long].sum() >= _SUSPICIOUS_ZEROS and matches(endings, "^0+$").all():
        column.refuse(
            is_long[rows],
            "is rounded: every long id has only zeros after its 15th digit, as a spreadsheet leaves them. "
            f"{_EXPORT_AGAIN} If the zeros are real, put a letter before each id.",
        )


def _refuse_two_cases(column: Column, units: np.ndarray, ids: pa.Array) -> None:
    """Two e-mail addresses would be one person, and two base-62 ids two people."""
    if (lower := _without_case(ids)).equals(ids) or len((folded := lower.dictionary_encode()).dictionary) == len(ids):
        return
    groups = folded.indices.to_numpy()
    first_rows = np.unique(groups[units], return_index=True)[1][groups[units]]
    differs = units != units[first_rows]
    column.refuse(
        differs,
        f"differs from {column.place(first_rows[differs.argmax()])} only in letter case. Set `unit_case` to ignore if "
        "such ids are one person, or to keep if they are two.",
    )
