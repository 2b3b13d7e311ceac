"""How closely the logged `privacy/train_loss` follows the exact loss on each recipe, and what logging costs a step.

It reads exact losses, so give it public data only. A recipe without a path trains on its synthetic data.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import lightning as L
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.loggers import CSVLogger

from benchmarks.workloads import build
from lightning_dp import DPStrategy
from lightning_dp.cli import main as lightning_dp
from lightning_dp.cli.terminal import quiet_lightning
from lightning_dp.core import step
from lightning_dp.engine.losses import EXPONENTS, LOWEST_EXPONENT

_SCALES = np.outer([1, -1], 2.0 ** (LOWEST_EXPONENT + np.arange(EXPONENTS))).flatten()


def follow(arguments: list[str]) -> None:
    """`arguments` are those of `lightning-dp run`."""
    exact, release = [], step.release_step

    def watched(total: Any, receipt: Any, batch_size: int, *others: Any) -> Any:
        exact.append(total.tally.double().numpy() @ _SCALES / batch_size)
        return release(total, receipt, batch_size, *others)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(step, "release_step", watched):
        lightning_dp(["run", *arguments, "--out", folder])
        logged = pd.read_csv(f"{folder}/metrics.csv").dropna(subset="privacy/delta").get("privacy/train_loss")
    if logged is None:
        print(f"| {arguments[0]} | noise hid the loss |")
        return
    true = pd.Series([part.mean() for part in np.array_split(exact, len(logged))], logged.index)
    errors, shown = (logged / true - 1).abs(), f"{logged.count()} of {len(logged)}"
    print(f"| {arguments[0]} | {true.iloc[0]:.3f} → {true.iloc[-1]:.3f} | {shown} | {errors.median():.1%} |")


class _Steps(L.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(time.process_time())


def seconds_a_step(model: str, logs: bool) -> float:
    """The mean, since only every fiftieth step writes a row. Both sides have a logger."""
    workload, steps = build(model, "small"), _Steps()
    with tempfile.TemporaryDirectory() as folder, quiet_lightning():
        L.Trainer(
            max_steps=220,
            strategy=DPStrategy(1.0, log_train_loss=logs, unsafe_seed=0),  # Both sides draw the same batches.
            callbacks=[steps],
            logger=CSVLogger(folder),
            log_every_n_steps=50 if logs else 10**9,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(workload.module, workload.loader(False, True))
    return (steps.ends[-1] - steps.ends[19]) / 200


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.train_loss", description=__doc__)
    parser.add_argument("--cost", nargs="+", default=[], metavar="MODEL", help="models of `benchmarks.speed`")
    options, arguments = parser.parse_known_args()
    if arguments:
        follow(arguments)
    torch.set_num_threads(1)
    for model in options.cost:
        pairs = [(seconds_a_step(model, False), seconds_a_step(model, True)) for _ in range(21)]
        added = statistics.median(logging / silent - 1 for silent, logging in pairs)
        print(f"| {model} | {1000 * statistics.median(silent for silent, _ in pairs):.1f} ms | {added:+.1%} |")


if __name__ == "__main__":
    main()
