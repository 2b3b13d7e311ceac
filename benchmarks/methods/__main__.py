"""Tunes each side's learning rate at each ε on a tenth of the training split, and then scores it on the test split.

Every run is saved as it ends, so the command resumes where it stopped.
"""

import argparse
import json
import secrets
import statistics
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.methods.tasks import TASKS, Splits, Task
from benchmarks.methods.training import METHODS, score
from lightning_dp.cli.terminal import quiet_lightning
from lightning_dp.files import replacing

VERSION = 1
#: The learning rate times the clip norm, and the clip norm.
Setting = tuple[float, float]


class Study:
    """One side's runs on one task."""

    def __init__(self, path: Path, task: Task, splits: Splits, side: str) -> None:
        self._path, self._task, self._side = path, task, side
        x, y, _, _ = splits
        cut = len(x) - max(len(x) // 10, 200)
        self._splits = {"test": splits, "validation": (x[:cut], y[:cut], x[cut:], y[cut:])}
        self._scores: dict[str, list[float]] = json.loads(path.read_text())["scores"] if path.exists() else {}

    def scores(self, split: str, epsilon: float, setting: Setting, runs: int) -> list[float]:
        rate, clip_norm = setting
        name = f"{split} {epsilon:g} {rate:g}" + ("" if clip_norm == self._task.clip_norm else f" {clip_norm:g}")
        found, task = self._scores.setdefault(name, []), replace(self._task, clip_norm=clip_norm)
        while len(found) < runs:
            torch.manual_seed(secrets.randbits(32))
            found.append(score(task, self._splits[split], self._side, epsilon, rate))
            with replacing(self._path) as partial:
                partial.write_text(json.dumps({"version": VERSION, "scores": self._scores}))
        return found

    def best_setting(self, epsilon: float, runs: int, tunes_clip: bool) -> Setting:
        """Moves the rate by factors of 2, and the clip norm by factors of 4, until no neighbour is better."""

        def mean(setting: Setting) -> float:
            return statistics.mean(self.scores("validation", epsilon, setting, runs))

        best, previous = (self._task.rate, self._task.clip_norm), None
        while best != previous:
            rate, clip = previous = best
            clips = [(rate, clip / 4), (rate, clip * 4)] if tunes_clip else []
            best = max(best, (rate / 2, clip), (rate * 2, clip), *clips, key=mean)
        return best


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.methods", description=__doc__)
    add = parser.add_argument
    add("task", choices=TASKS)
    add("data", type=Path)
    add("--sides", nargs="+", choices=["opacus", *METHODS], default=["opacus", "preconditioned"])
    add("--epsilons", nargs="+", type=float, default=[1.5, 3.0])
    add("--runs", type=int, default=3)
    add("--tuning-runs", type=int, default=1, help="for each rate")
    add("--tune-clip", action="store_true", help="the clip norm too")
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
    for side in options.sides:
        study = Study(options.out / f"{options.task}-{task.batch_size}-{task.epochs}-{side}.json", task, splits, side)
        with quiet_lightning():
            for epsilon in options.epsilons:
                rate, clip = study.best_setting(epsilon, options.tuning_runs, options.tune_clip)
                scores = study.scores("test", epsilon, (rate, clip), options.runs)
                spread = statistics.stdev(scores) if len(scores) > 1 else float("nan")
                figure = f"{statistics.mean(scores):.4f} ± {spread:.4f}"
                print(f"| {options.task} | {side} | {epsilon:g} | {rate:g} | {clip:g} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
