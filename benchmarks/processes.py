"""Throughput of two one-thread processes against one, at the same logical batch, on a compute-bound model."""

import argparse
import statistics
import time
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks.workloads import build
from lightning_dp import DistributedDPStrategy

_WARM_UP = 2


class StepTime(L.Callback):
    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        torch.set_num_threads(1)
        if trainer.global_step == _WARM_UP:
            self.started = time.perf_counter()

    def on_train_end(self, trainer: L.Trainer, _: L.LightningModule) -> None:
        seconds = (time.perf_counter() - self.started) / (trainer.global_step - _WARM_UP)
        trainer.callback_metrics["seconds"] = torch.tensor(seconds)


def seconds_per_step(processes: int, options: argparse.Namespace) -> float:
    workload = build(options.model, batch_size=options.batch_size)
    strategy = DistributedDPStrategy(1.0, max_physical_batch_size=options.physical_size, start_method="fork")
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=processes,
        max_steps=_WARM_UP + options.steps,
        callbacks=[StepTime()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(workload.module, DataLoader(workload.dataset, options.batch_size // processes))
    return float(trainer.callback_metrics["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.processes", description=__doc__)
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--batch-size", type=int, default=4096, help="logical")
    parser.add_argument("--physical-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rounds = [[seconds_per_step(processes, options) for processes in (1, 2)] for _ in range(options.rounds)]
    one, two = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"{options.model}: one process {one * 1e3:.0f} ms a step, two {two * 1e3:.0f} ms, {one / two:.2f}× as fast")


if __name__ == "__main__":
    main()
