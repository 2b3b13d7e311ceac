"""Noised totals by key, modelled on the summary reports of the Privacy Sandbox's Aggregation Service."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_dp.accounting.unit_names import PERSON
from lightning_dp.errors import PrivacyError, require_choice, require_number
from lightning_dp.summaries.bounding import DEFAULT_BUDGET, bounded_totals, checked_budget
from lightning_dp.summaries.buckets import SummaryReport
from lightning_dp.summaries.discrete_noise import DiscreteNoise, LedgerLike
from lightning_dp.summaries.keys import Keys, rows_to_count
from lightning_dp.summaries.table_input import check_decimal, read_source
from lightning_dp.tables.cells import read_numbers
from lightning_dp.tables.delimited import column_key
from lightning_dp.tables.ids import UnitCase, read_units
from lightning_dp.tables.public_lists import refuse_extract
from lightning_dp.tables.table import Table

COUNT = "count"  # the measure that is 1 in every row, unless the table has a column of that name


def summary_report(
    data: Any,
    keys: Any,
    epsilon: float,
    *,
    budget: int = DEFAULT_BUDGET,
    scale: float | None = None,
    measures: Mapping[str, float] | None = None,
    mechanism: str = "laplace",
    delta: float | None = None,
    confidence: float = 0.95,
    unit_column: str = "unit",
    key_column: str = "key",
    unit_case: UnitCase = None,
    decimal: str | None = None,
    ledger: LedgerLike = None,
) -> SummaryReport:
    """Release a noised total for every declared key. The report is (ε, δ)-DP for adding or removing one unit's rows.

    Args:
        data: Rows of unit, key and value: a DataFrame, an Arrow table, or the path of a CSV or Parquet file.
        keys: A list of keys, or a table with a `key` column. They are published, so they must not come from `data`.
        epsilon: What the report costs each unit.
        budget: The most that one unit adds, after scaling, over all keys and measures. More is scaled down to it.
        scale: Multiplies `value` before the noise, and divides it after. Short for `measures={"value": scale}`.
        measures: The columns to total, each with its scale. `"count"` counts rows.
        mechanism: `"laplace"`, or `"gaussian"`, which takes `delta`.
        unit_case: `"ignore"` or `"keep"`, where two ids differ only in letter case.
        decimal: `"."` or `","`, where a number in text, such as 1,234, could be read in two ways.
        ledger: The dataset's ledger, which is charged before any noise is drawn.

    Returns:
        A noised total with its interval for each key and measure. Nothing done with it costs more ε.

    Example:
        ```python
        report = summary_report("visits.csv", keys=["north", "south"], epsilon=1.0, scale=100)
        print(report.bucket("north").metric)
        ```
    """
    noise = DiscreteNoise.checked(mechanism, epsilon, delta, checked_budget(budget))
    scales = _checked_measures(scale, measures)
    confidence = require_number("confidence", confidence, above=0, below=1)
    require_choice("unit_case", unit_case, (None, "ignore", "keep"))
    check_decimal(decimal, data)
    dataset_ledger = noise.open_ledger(ledger, PERSON)
    declared = keys if isinstance(keys, Keys) else Keys.read(keys, key_column, unit_column)

    names = [unit_column, key_column, *scales]
    if len(set(map(column_key, names))) < len(names):
        raise PrivacyError(f"The unit, the key and each measure need a column of their own, but are {names}.")
    table = read_source(data, "data", [name for name in names if name != COUNT], [COUNT] if COUNT in names else [])
    if declared.table is not None:
        refuse_extract(declared.table, [key_column], [name for name in scales if name in table], table.header)
    units, ids = read_units(table.column(unit_column), unit_case)
    places = declared.locate(table.column(key_column))
    amounts = [_amounts(table, name, factor, decimal) for name, factor in scales.items()]

    kept = rows_to_count(table.column(key_column), places, units, noise.epsilon)
    totals = bounded_totals(
        np.tile(units[kept], len(scales)),
        ids,
        np.concatenate([places[kept] * len(scales) + measure for measure in range(len(scales))]),
        np.concatenate([column[kept] for column in amounts]),
        len(declared.names) * len(scales),
        noise.sensitivity,
    )
    description = f"{', '.join(scales)} by {len(declared.names):,} declared keys, {mechanism.title()} noise"
    noised = noise.release(totals, dataset_ledger, "summary", description, PERSON)
    return SummaryReport(declared, scales, noised, noise, confidence)


def checked_scale(name: str, scale: float) -> float:
    return require_number(name, scale, at_least=1e-100, at_most=1e100)  # so that scaling back cannot overflow


def _checked_measures(scale: float | None, measures: Mapping[str, float] | None) -> dict[str, float]:
    if measures is None:
        return {"value": 1.0 if scale is None else checked_scale("scale", scale)}
    if scale is not None:
        raise PrivacyError("Give `scale` or `measures`, not both. Each measure has its own scale.")
    if not isinstance(measures, Mapping) or not measures or not all(isinstance(name, str) for name in measures):
        raise PrivacyError('`measures` must give each column its scale, such as {"count": 8192, "value": 40}.')
    return {name: checked_scale(f"the scale of {name}", factor) for name, factor in measures.items()}


def _amounts(table: Table, measure: str, scale: float, decimal: str | None) -> np.ndarray:
    if measure not in table:
        return np.full(len(table), scale)
    column = table.column(measure)
    values = read_numbers(column, decimal)
    column.refuse(values < 0, "is negative. Report gains and losses as two measures, and subtract the results.")
    with np.errstate(over="ignore"):  # a product too large for a float is held to the budget like any other
        return values * scale
