"""Tunes each side at each ε on a tenth of the training split, and then scores it on the test split.

Every run is saved as it ends, so the command resumes where it stopped.
"""

import argparse
import json
import logging
import secrets
import statistics
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.methods.tasks import TASKS, Splits, Task
from benchmarks.methods.training import METHODS, score
from lightning_dp.files import replacing

VERSION = 1
#: What the search multiplies or divides each setting by.
FACTORS = {"rate": 2, "clip_norm": 4, "decay": 3}


class Study:
    """One side's runs on one task."""

    def __init__(self, path: Path, splits: Splits, side: str) -> None:
        self._path, self._side = path, side
        x, y, _, _ = splits
        cut = len(x) - max(len(x) // 10, 200)
        self._splits = {"test": splits, "validation": (x[:cut], y[:cut], x[cut:], y[cut:])}
        self._scores: dict[str, list[float]] = json.loads(path.read_text())["scores"] if path.exists() else {}

    def scores(self, split: str, epsilon: float, task: Task, runs: int) -> list[float]:
        found = self._scores.setdefault(f"{split} {epsilon:g} {task.rate:g} {task.clip_norm:g} {task.decay:g}", [])
        while len(found) < runs:
            torch.manual_seed(secrets.randbits(32))
            found.append(score(task, self._splits[split], self._side, epsilon))
            with replacing(self._path) as partial:
                partial.write_text(json.dumps({"version": VERSION, "scores": self._scores}))
        return found

    def tuned(self, task: Task, epsilon: float, runs: int, settings: list[str]) -> Task:
        """Moves each setting in turn, for as long as that helps."""

        def mean(task: Task) -> float:
            return statistics.mean(self.scores("validation", epsilon, task, runs))

        for name in settings:
            previous = None
            while task != previous:
                previous, value, factor = task, getattr(task, name), FACTORS[name]
                task = max(task, *(replace(task, **{name: new}) for new in (value / factor, value * factor)), key=mean)
        return task


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.methods", description=__doc__)
    add = parser.add_argument
    add("task", choices=TASKS)
    add("data", type=Path)
    add("--sides", nargs="+", choices=["opacus", *METHODS], default=["opacus", "preconditioned"])
    add("--epsilons", nargs="+", type=float, default=[3.0, 1.5], help="each search starts where the last one ended")
    add("--runs", type=int, default=3)
    add("--tuning-runs", type=int, default=1, help="for each setting")
    add("--tune", nargs="*", choices=FACTORS, default=list(FACTORS))
    add("--batch-size", type=int)
    add("--epochs", type=int)
    add("--rate", type=float, help="where the search starts")
    add("--out", type=Path, default=Path("runs/methods"))
    options = parser.parse_args()
    changes = {name: value for name in ("batch_size", "epochs", "rate") if (value := getattr(options, name))}
    task = replace(TASKS[options.task], **changes)
    splits = task.load(options.data)
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for side in options.sides:
        study, best = (
            Study(options.out / f"{options.task}-{task.batch_size}-{task.epochs}-{side}.json", splits, side),
            task,
        )
        for epsilon in options.epsilons:
            best = study.tuned(best, epsilon, options.tuning_runs, options.tune)
            scores = study.scores("test", epsilon, best, options.runs)
            spread = statistics.stdev(scores) if len(scores) > 1 else float("nan")
            chosen = ", ".join(f"{name} {getattr(best, name):.3g}" for name in FACTORS)
            print(f"| {side} | {epsilon:g} | {chosen} | {statistics.mean(scores):.4f} ± {spread:.4f} |", flush=True)


if __name__ == "__main__":
    main()
