"""Time summary reports against PipelineDP's local backend, and from one to ten million rows.

    pip install --target /some/folder --no-deps pipeline-dp python-dp dill
    PYTHONPATH=/some/folder OMP_NUM_THREADS=1 python -m benchmarks.summaries

Both libraries release a Laplace sum for each of 10,000 public keys at ε = 10, from the same rows. Each gets them in its
own form in memory (a DataFrame, a list of tuples), and then from the same CSV file. Times are CPU seconds, the best of
the repeats, with imports only in the row for the command.
"""

import argparse
import csv
import importlib.util
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_dp import summary_report

KEYS = [f"campaign-{index}" for index in range(10_000)]
EPSILON = 10.0
ROWS_PER_UNIT = 10
LARGEST_VALUE = 13_106  # puts about half of the units over the default budget


def make_rows(count: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    units = pd.Series([f"user-{index}" for index in range(count // ROWS_PER_UNIT)])
    return pd.DataFrame(
        {
            "unit": units.array.take(random.integers(len(units), size=count)),
            "key": pd.Series(KEYS).array.take(random.integers(len(KEYS), size=count)),
            "value": random.integers(LARGEST_VALUE + 1, size=count),
        }
    )


def ours(source: Any) -> None:
    assert len(summary_report(source, KEYS, EPSILON).buckets) == len(KEYS)


def pipeline_dp_sums(rows: Iterable[tuple[str, str, int]]) -> None:
    import pipeline_dp

    accountant = pipeline_dp.NaiveBudgetAccountant(total_epsilon=EPSILON, total_delta=0)
    settings = pipeline_dp.AggregateParams(
        metrics=[pipeline_dp.Metrics.SUM],
        noise_kind=pipeline_dp.NoiseKind.LAPLACE,
        max_partitions_contributed=ROWS_PER_UNIT,
        max_contributions_per_partition=1,
        min_value=0,
        max_value=LARGEST_VALUE,
    )
    extractors = pipeline_dp.DataExtractors(
        privacy_id_extractor=itemgetter(0), partition_extractor=itemgetter(1), value_extractor=itemgetter(2)
    )
    engine = pipeline_dp.DPEngine(accountant, pipeline_dp.LocalBackend())
    sums = engine.aggregate(rows, settings, extractors, public_partitions=KEYS)
    accountant.compute_budgets()
    assert len(list(sums)) == len(KEYS)


def pipeline_dp_from_csv(path: Path) -> None:
    with path.open(newline="") as file:
        records = csv.reader(file)
        next(records)
        pipeline_dp_sums([(unit, key, int(value)) for unit, key, value in records])


def command(path: Path) -> None:
    keys = path.with_name("keys.csv")
    keys.write_text("\n".join(["key", *KEYS]))
    options = [path, "--keys", keys, "--epsilon", str(EPSILON), "--json"]
    subprocess.run([sys.executable, "-m", "lightning_dp.cli", "summary", *options], check=True, capture_output=True)


def cpu_seconds(work: Callable[[Any], None], source: Any, repeats: int) -> float:
    def clock() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(repeats):
        start = clock()
        work(source)
        times.append(clock() - start)
    return min(times)


def measure(count: int, folder: Path, repeats: int, with_peer: bool) -> None:
    frame, text, parquet = make_rows(count), folder / "rows.csv", folder / "rows.parquet"
    frame.to_csv(text, index=False)
    frame.to_parquet(parquet)
    cases = {"DataFrame": (ours, frame), "CSV": (ours, text), "Parquet": (ours, parquet), "command": (command, text)}
    peers: dict[str, tuple[Callable[[Any], None], Any]] = {}
    if with_peer:
        tuples = list(frame.itertuples(index=False, name=None))
        pipeline_dp_sums(tuples[:100])  # imports
        peers = {"DataFrame": (pipeline_dp_sums, tuples), "CSV": (pipeline_dp_from_csv, text)}
    for name, case in cases.items():
        seconds = cpu_seconds(*case, repeats)
        line = f"{count:>12,}  {name:<10}{seconds:>8.2f}{1e6 * seconds / count:>10.2f}"
        if name in peers:
            theirs = cpu_seconds(*peers[name], repeats)
            line += f"{theirs:>14.2f}{theirs / seconds:>7.1f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[1_000_000, 10_000_000], help="PipelineDP gets the first"
    )
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not (has_peer := importlib.util.find_spec("pipeline_dp") is not None):
        print("PipelineDP is not installed, and is left out. See --help.", file=sys.stderr)
    print(f"{'rows':>12}  {'input':<10}{'s':>8}{'µs a row':>10}{'PipelineDP s':>14}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        for count in args.rows:
            measure(count, Path(folder), args.repeats, has_peer and count == args.rows[0])


if __name__ == "__main__":
    main()
