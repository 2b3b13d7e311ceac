"""Reads whichever of a run's, a sweep's and an audit's files a folder holds. It runs no code from them."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from lightning_dp.accounting import CHECKPOINT_KEY, Ledger
from lightning_dp.accounting.checkpoint import read_checkpoint
from lightning_dp.accounting.journal import journal_path, read_journal
from lightning_dp.errors import PrivacyError
from lightning_dp.tuning.report.history import History, read_history

T = TypeVar("T")
FORMAT_VERSION = 1
MOST_BYTES = 256 * 2**20
MOST_SETTINGS = 200
# `unsafe_seed` would let the reader subtract the noise.
_SECRET = re.compile(r"(unsafe_seed|key|token|secret|password)$", re.IGNORECASE)
_KNOWN_FILES = ("result.json", "metrics.csv", "last.ckpt", "tune.json", "audit.json")


@dataclass(frozen=True)
class Guarantee:
    epsilon: float
    delta: float
    statement: str
    unit: str | None = None
    units: int | None = None
    steps: int | None = None
    planned_epsilon: float | None = None
    has_caveats: bool = False
    has_private_metrics: bool = False
    #: Said when the figure does not come from a finished run's result.
    provenance: str = ""


@dataclass(frozen=True)
class RunRecord:
    guarantee: Guarantee | None
    history: History
    figures: dict[str, float]
    settings: dict[str, str]
    synthetic: bool
    tests_on_protected_units: bool


class Point(NamedTuple):
    epsilon: float
    mean: float
    std: float
    values: list[float]
    high_variance: bool


class CosineGrid(NamedTuple):
    clip_norms: list[float]
    noise_multipliers: list[float]
    cosines: list[list[float]]


@dataclass(frozen=True)
class Sweep:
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


@dataclass(frozen=True)
class Audit:
    lower_bound: float
    claimed: float
    delta: float
    confidence: float
    canaries: int
    guesses: int
    correct: int
    passed: bool
    statement: str
    ceiling: float  # the bound if every guess had been right

    @property
    def has_claim(self) -> bool:
        return self.claimed < math.inf

    @property
    def could_refute(self) -> bool:
        return self.ceiling > self.claimed


class Sources(NamedTuple):
    run: RunRecord | None
    sweep: Sweep | None
    audit: Audit | None


def read_folder(folder: Path) -> Sources:
    if not folder.is_dir():
        raise PrivacyError(f"{folder} is not a folder. Give the one that `run`, `tune` or a CSVLogger wrote to.")
    sweep, audit = _read(folder / "tune.json", _sweep), _read(folder / "audit.json", _audit)
    sources = Sources(_run(sweep.best_run if sweep and sweep.best_run else folder), sweep, audit)
    if not any(sources):
        inside = sorted(path.parent for depth in ("*", "*/*") for path in folder.glob(f"{depth}/metrics.csv"))
        hint = f"Did you mean {inside[-1]}?" if inside else "Give a folder that `run`, `tune` or a CSVLogger wrote."
        raise PrivacyError(f"{folder} holds none of {', '.join(_KNOWN_FILES)}. {hint}")
    return sources


def _read(path: Path, parse: Callable[[Path], T]) -> T | None:
    if not path.is_file():
        return None
    if path.stat().st_size > MOST_BYTES:
        raise PrivacyError(f"{path} is over {MOST_BYTES // 2**20} MiB, the most that a report reads.")
    try:
        return parse(path)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, csv.Error, yaml.YAMLError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise PrivacyError(f"Cannot read {path}: {cause}. Restore the file as it was written.") from error


def _run(folder: Path) -> RunRecord | None:
    history = _read(folder / "metrics.csv", read_history)
    result, stated = _read(folder / "result.json", _result) or ({}, None)
    latest = history.latest if history else {}
    logged = latest.get("privacy/epsilon")
    # The log is in float32. If it is further ahead than that explains, training went on after the result was written.
    if stated is None or (logged is not None and logged > stated.epsilon * (1 + 1e-6)):
        result, stated = {}, _from_ledger(folder, logged)
    if stated is None and logged is not None:
        stated = _from_log(logged, latest.get("privacy/delta", math.nan))
    if stated is None and history is None and not _checkpoints(folder):
        return None
    figures = {
        name: float(value)
        for name, value in (latest | result).items()
        if name.startswith(("val", "test")) and type(value) in (int, float) and math.isfinite(value)
    }
    settings = _read(folder / "config.yaml", _settings) or {}
    synthetic, tests_exposed = result.get("synthetic") is True, result.get("test_metrics_private") is False
    return RunRecord(stated, history or History(), figures, settings, synthetic, tests_exposed)


def _result(path: Path) -> tuple[dict[str, Any], Guarantee]:
    result = _json(path)
    return result, _guarantee(result, result["statement"])


def _guarantee(values: dict[str, Any], statement: str, provenance: str = "") -> Guarantee:
    return Guarantee(
        epsilon=_epsilon(values["epsilon"]),
        delta=_number(values["delta"]),
        statement=str(statement),
        unit=values.get("unit"),
        units=values.get("units") and int(values["units"]),
        steps=values.get("steps") and int(values["steps"]),
        planned_epsilon=_epsilon(values["planned_epsilon"]) if "planned_epsilon" in values else None,
        has_caveats=bool(values.get("caveats")),
        has_private_metrics=bool(values.get("metric_releases")),
        provenance=provenance,
    )


def _from_ledger(folder: Path, logged: float | None) -> Guarantee | None:
    """The newest checkpoint's ledger, brought up to date by its journal. With no checkpoint, the newest journal."""
    if checkpoints := _checkpoints(folder):
        source = max(checkpoints, key=_modified)
        checkpoint = read_checkpoint(source)
        if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
            return None
        ledger = Ledger.from_dict(checkpoint[CHECKPOINT_KEY].get("ledger"))
        if (journal := journal_path(source.parent, ledger)).is_file():
            ledger.absorb(read_journal(journal).ledger)
    elif journals := _find(folder, "privacy-*.journal"):
        ledger = read_journal(max(journals, key=_modified)).ledger
    else:
        return None
    report = ledger.report()
    if logged is not None and logged > report.epsilon * (1 + 1e-6):
        return None
    unfinished = "The run has not reached the end of its plan. " if report.steps != report.planned_steps else ""
    return _guarantee(report.to_dict(), str(report), f"{unfinished}ε was computed from the run's privacy ledger.")


def _from_log(epsilon: float, delta: float) -> Guarantee:
    provenance = (
        "This is the last ε in the log. The folder has no up-to-date privacy ledger, so the unit, any caveats and "
        "any later steps are unknown."
    )
    return Guarantee(epsilon, delta, "", has_caveats=True, provenance=provenance)


def _checkpoints(folder: Path) -> list[Path]:
    return _find(folder, "*.ckpt")


def _find(folder: Path, pattern: str) -> list[Path]:
    return [*folder.glob(pattern), *folder.glob(f"checkpoints/{pattern}")]


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns


def _settings(path: Path) -> dict[str, str]:
    """Only what shapes training. A logger's section, say, could hold an access key."""
    config = yaml.safe_load(path.read_bytes())
    trainer = config.get("trainer") or {}
    callbacks = trainer.get("callbacks") or []
    sections = [config.get("model"), config.get("data"), trainer.get("strategy")]
    sections += [c for c in callbacks if isinstance(c, dict) and str(c.get("class_path")).startswith("lightning_dp.")]
    settings = {f"Trainer {name}": trainer.get(name) for name in ("max_epochs", "precision", "devices")}
    for section in sections:
        if isinstance(section, dict):
            settings |= _arguments(section)
    return {name: str(value) for name, value in list(settings.items())[:MOST_SETTINGS] if value is not None}


def _arguments(section: dict[str, Any]) -> Iterator[tuple[str, object]]:
    owner = str(section.get("class_path")).rpartition(".")[2]
    for name, value in (section.get("init_args") or {}).items():
        if value is not None and _SECRET.search(name):
            value = "withheld"
        if isinstance(value, str | int | float):
            yield f"{owner} {name}", value


def _sweep(path: Path) -> Sweep:
    sweep = _json(path, versioned=True)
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
                "epsilon": _epsilon(trial["epsilon"]),
                "value": _number(trial["value"]),
            }
            for trial in sweep["trials"]
        ],
        spent_epsilon=_epsilon(sweep["spent"]["epsilon"]),
        statement=str(sweep["statement"]),
        grid=_grid(grid) if grid else None,
        best_run=path.parent / best_run if best_run else None,
    )


def _shown(settings: dict[str, Any]) -> dict[str, str]:
    return {name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in settings.items()}


def _point(point: dict[str, Any]) -> Point:
    values = [_number(value) for value in point.get("values", ())]
    epsilon, std = _epsilon(point.get("epsilon")), float(point.get("std") or 0)
    return Point(epsilon, _number(point["mean"]), std, values, bool(point.get("high_variance")))


def _grid(grid: dict[str, Any]) -> CosineGrid:
    clip_norms, sigmas = ([float(value) for value in grid[name]] for name in ("clip_norms", "noise_multipliers"))
    cosines = [[_number(value) for value in row] for row in grid["cosines"]]
    if not clip_norms or not sigmas or [len(row) for row in cosines] != [len(sigmas)] * len(clip_norms):
        raise ValueError("`cosines` must have a row for each clip norm and a column for each noise multiplier")
    return CosineGrid(clip_norms, sigmas, cosines)


def _audit(path: Path) -> Audit:
    audit = _json(path, versioned=True)
    return Audit(
        lower_bound=float(audit["epsilon_lower_bound"]),
        claimed=_epsilon(audit["epsilon"]),
        delta=_number(audit["delta"]),
        confidence=float(audit["confidence"]),
        canaries=int(audit["canaries"]),
        guesses=int(audit["guesses"]),
        correct=int(audit["correct"]),
        passed=audit["passed"] is True,
        statement=str(audit["statement"]),
        ceiling=_epsilon(audit.get("ceiling")),
    )


def _json(path: Path, *, versioned: bool = False) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise TypeError("it is not a JSON object")
    if versioned and content["version"] != FORMAT_VERSION:
        raise ValueError(f"it has format {content['version']!r}, and this lightning-dp reads format {FORMAT_VERSION}")
    return content


def _epsilon(value: Any) -> float:
    """JSON has no infinity, so no guarantee is written as null."""
    if value is not None and not float(value) >= 0:
        raise ValueError(f"ε is {value!r}")
    return math.inf if value is None else float(value)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
