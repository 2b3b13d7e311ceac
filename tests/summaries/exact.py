"""Reports at an ε so large that the noise is zero, which show the bounded totals themselves."""

import pandas as pd

from lightning_dp import summary_report

NO_NOISE = 1e13


def frame(rows):
    return pd.DataFrame(rows, columns=["unit", "key", "value"])


def totals(data, keys, **options):
    data = frame(data) if isinstance(data, list) else data
    return [bucket.metric for bucket in summary_report(data, keys, NO_NOISE, **options).buckets]
