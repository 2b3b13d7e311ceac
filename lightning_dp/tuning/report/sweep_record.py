"""Reads tune.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lightning_dp.files import Format
from lightning_dp.tuning.report.fields import as_epsilon, as_number

TUNE_FORMAT = Format(version=1)


class Point(NamedTuple):
    """The metric over repeated runs at one ε."""

    epsilon: float
    mean: float
    std: float
    high_variance: bool


class CosineGrid(NamedTuple):
    """`cosines` has a row for each clip norm, and a column for each noise multiplier."""

    clip_norms: list[float]
    noise_multipliers: list[float]
    cosines: list[list[float]]


@dataclass(frozen=True)
class Sweep:
    """What tune.json says."""

    metric: str
    maximises: bool
    tolerance: float | None
    baseline: Point | None
    curve: list[Point]
    chosen: Point | None
    misses_tolerance: bool
    settings: dict[str, str]
    trials: list[dict[str, Any]]
    spent_epsilon: float
    statement: str
    grid: CosineGrid | None
    best_run: Path | None
    synthetic: bool
    #: Whether a run has written to the same folder.
    shares_folder: bool


def read_sweep(path: Path) -> Sweep:
    sweep = TUNE_FORMAT.read(path, dict)
    chosen, grid, best_run = sweep.get("chosen"), sweep.get("cosine_grid"), sweep.get("best_run")
    if best_run and not (path.parent / best_run).resolve().is_relative_to(path.parent.resolve()):
        raise ValueError("`best_run` lies outside its folder")
    return Sweep(
        metric=str(sweep["metric"]),
        maximises=sweep["mode"] == "max",
        tolerance=None if sweep.get("tolerance") is None else float(sweep["tolerance"]),
        baseline=_point(sweep["baseline"]) if sweep.get("baseline") else None,
        curve=sorted(map(_point, sweep["curve"])),
        chosen=_point(chosen) if chosen else None,
        misses_tolerance=(chosen or {}).get("within_tolerance") is False,
        settings=_shown(chosen.get("settings", {})) if chosen else {},
        trials=[
            {
                "stage": str(trial["stage"]),
                "settings": _shown(trial["settings"]),
                "epsilon": as_epsilon(trial["epsilon"]),
                "value": as_number(trial["value"]),
            }
            for trial in sweep["trials"]
        ],
        spent_epsilon=as_epsilon(sweep["spent"]["epsilon"]),
        statement=str(sweep["statement"]),
        grid=_grid(grid) if grid else None,
        best_run=path.parent / best_run if best_run else None,
        synthetic=sweep.get("synthetic") is True,
        shares_folder=path.with_name("metrics.csv").exists(),
    )


def _shown(settings: dict[str, Any]) -> dict[str, str]:
    return {name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in settings.items()}


def _point(point: dict[str, Any]) -> Point:
    epsilon, std = as_epsilon(point.get("epsilon")), float(point.get("std") or 0)
    return Point(epsilon, as_number(point["mean"]), std, bool(point.get("high_variance")))


def _grid(grid: dict[str, Any]) -> CosineGrid:
    clip_norms, sigmas = ([float(value) for value in grid[name]] for name in ("clip_norms", "noise_multipliers"))
    cosines = [[as_number(value) for value in row] for row in grid["cosines"]]
    if not clip_norms or not sigmas or [len(row) for row in cosines] != [len(sigmas)] * len(clip_norms):
        raise ValueError("`cosines` must have a row for each clip norm and a column for each noise multiplier")
    return CosineGrid(clip_norms, sigmas, cosines)
