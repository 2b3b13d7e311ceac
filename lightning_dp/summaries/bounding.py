"""Holds each unit to the contribution budget.

The guarantee needs two things of `bounded_totals`. What a unit adds is a function of that unit's id and rows alone.
And it is a vector of whole numbers, none negative, whose sum is at most the budget. Floating point only proposes
shares; the limit is applied in integers.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array

from lightning_dp.errors import PrivacyError, require_integer

DEFAULT_BUDGET = 2**16
LARGEST_BUDGET = 2**32  # 2³¹ units cannot overflow a total
_FRACTION_BITS = np.uint64(28)


def checked_budget(budget: int, name: str = "budget") -> int:
    if (budget := require_integer(name, budget, at_least=1)) > LARGEST_BUDGET:
        raise PrivacyError(f"`{name}` must be at most {LARGEST_BUDGET:,}, but is {budget:,}.")
    return budget


def bounded_totals(
    units: np.ndarray, ids: pa.Array, buckets: np.ndarray, amounts: np.ndarray, bucket_count: int, budget: int
) -> np.ndarray:
    """The whole total of each bucket. Row i adds `amounts[i]` to `buckets[i]`, and belongs to `ids[units[i]]`."""
    amounts = np.minimum(amounts, budget)
    unit_totals = np.bincount(units, amounts, len(ids))
    needs_sharing = unit_totals > budget
    needs_sharing[units[amounts != np.floor(amounts)]] = True

    totals = np.zeros(bucket_count, np.int64)
    shared = needs_sharing[units]
    np.add.at(totals, buckets, np.where(shared, 0, amounts).astype(np.int64))
    if shared.any():
        owners = units[shared]
        shares = amounts[shared] * (budget / np.maximum(unit_totals, budget))[owners]
        fine = np.ceil(np.ldexp(shares, int(_FRACTION_BITS))).astype(np.uint64)
        by_unit = csr_array((fine, (owners, buckets[shared])), (len(ids), bucket_count))[np.flatnonzero(needs_sharing)]
        np.add.at(totals, by_unit.indices, _round_within_budget(by_unit, ids.filter(needs_sharing), budget))
    return totals


def _round_within_budget(by_unit: csr_array, ids: pa.Array, budget: int) -> np.ndarray:
    """Round each unit's running total, not each share, so that many small shares are not all lost.

    The point at which a unit rounds up is a hash of its id. Over many units that has no bias, and the same table
    always gives the same totals.
    """
    starts, lengths = by_unit.indptr[:-1], np.diff(by_unit.indptr)
    offsets = pd.util.hash_array(ids.to_numpy(zero_copy_only=False), categorize=False) >> (64 - _FRACTION_BITS)
    running = np.cumsum(by_unit.data)
    # The sum over all units may wrap around 2⁶⁴. Taking away what came before a unit undoes that exactly.
    running -= np.repeat(running[starts] - by_unit.data[starts] - offsets, lengths)
    reached = np.minimum(running >> _FRACTION_BITS, budget).astype(np.int64)
    steps = np.diff(reached, prepend=0)
    steps[starts] = reached[starts]
    return steps
