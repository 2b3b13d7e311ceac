"""Which runs are made for one side of one recipe, and the file that remembers them."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.accuracy.runs import Cell
from benchmarks.accuracy.tasks import Task
from lightning_dp.cli.catalogue import find_recipe
from lightning_dp.files import replacing

VERSION = 1
EPSILONS = (0.5, 1.5, 3.0, 8.0)
RUNS = 3
TUNING_EPSILON = 1.5
#: Multiples of the recipe's learning rate and clip norm.
NEIGHBOURS = ((0.5, 1.0), (2.0, 1.0), (1.0, 0.5), (1.0, 2.0))

Run = dict[str, Any]


class Study:
    """Each run is saved as it ends, and is not made again."""

    def __init__(self, folder: Path, task: Task, side: str) -> None:
        self.path, self.task, self.side = folder / f"{task.recipe}-{side}.json", task, side
        self.clear()
        if self.path.exists():
            saved = json.loads(self.path.read_text())
            if saved["version"] != VERSION:
                raise SystemExit(f"{self.path} has format {saved['version']}, not {VERSION}. Choose another --out.")
            self.source, self.runs = saved["source"], saved["runs"]

    def clear(self) -> None:
        self.source, self.runs = _source_digest(self.task.recipe), []

    @property
    def is_stale(self) -> bool:
        return bool(self.runs) and self.source != _source_digest(self.task.recipe)

    def complete(self, measure: Callable[[Cell], Run], runs: int) -> None:
        if self.side == "plain":
            self._fill(Cell("plain", None), runs, measure)
            return
        start, *neighbours = self._grid()
        self._fill(start, RUNS, measure)
        for cell in neighbours:
            self._fill(cell, self.task.tuning_runs, measure)
        for epsilon in EPSILONS:
            self._fill(self.test_cell(epsilon), runs, measure)

    def test_cell(self, epsilon: float | None) -> Cell:
        """With the recipe's own settings, unless a neighbour's mean beats every validation run of those."""
        start, *neighbours = self._grid()
        to_beat, best = max(self.scores(start), default=0), start
        for cell in neighbours:
            if (scores := self.scores(cell)) and mean(scores) > to_beat:
                to_beat, best = mean(scores), cell
        return replace(best, epsilon=epsilon, split="test")

    def runs_of(self, cell: Cell) -> list[Run]:
        return [run for run in self.runs if run["cell"] == asdict(cell)]

    def scores(self, cell: Cell, metric: str | None = None) -> list[float]:
        return [run["scores"][metric or self.task.metrics[0]] for run in self.runs_of(cell)]

    def _grid(self) -> list[Cell]:
        return [Cell(self.side, TUNING_EPSILON, "validation", *point) for point in ((1.0, 1.0), *NEIGHBOURS)]

    def _fill(self, cell: Cell, runs: int, measure: Callable[[Cell], Run]) -> None:
        while len(self.runs_of(cell)) < runs:
            self.runs.append({"cell": asdict(cell), **measure(cell)})
            with replacing(self.path) as partial:
                partial.write_text(json.dumps({"version": VERSION, "source": self.source, "runs": self.runs}))
            seconds = self.runs[-1]["cpu_seconds"]
            print(f"{self.task.recipe}, {cell}: {self.scores(cell)[-1]:.4f} in {seconds:.0f} s", flush=True)


def _source_digest(recipe: str) -> str:
    config = find_recipe(recipe)
    files = sorted([config, *config.parent.glob("*.py"), config.parents[1] / "base.py"])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
