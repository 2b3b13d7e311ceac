"""Gathers whichever of a run's, a sweep's and an audit's records a folder holds."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lightning_dp.errors import PrivacyError
from lightning_dp.tuning.report.audit_record import Audit, read_audit
from lightning_dp.tuning.report.fields import read_if_present
from lightning_dp.tuning.report.guarantee import Guarantee, read_guarantee
from lightning_dp.tuning.report.history import History, read_history
from lightning_dp.tuning.report.shown_settings import read_settings
from lightning_dp.tuning.report.sweep_record import Sweep, read_sweep

_KNOWN_FILES = ("result.json", "metrics.csv", "last.ckpt", "tune.json", "audit.json")
_MOST_DIFFERENCES = 5


@dataclass(frozen=True)
class RunEvidence:
    """What a folder holds about one run."""

    guarantee: Guarantee | None
    history: History
    figures: dict[str, float]
    #: Those of a `PrivateMetric`, each with the half-width of its 95% interval.
    noised_figures: dict[str, tuple[float, float]]
    settings: dict[str, str]
    synthetic: bool
    tests_on_protected_units: bool


class Evidence(NamedTuple):
    """All that a report is made from."""

    run: RunEvidence | None
    sweep: Sweep | None
    audit: Audit | None

    @property
    def audit_mismatch(self) -> str:
        """Says how the audit differs from the run that it shares a folder with. Empty if it does not."""
        if self.audit is None or self.run is None:
            return ""
        guarantee = self.run.guarantee
        if self.sweep and guarantee:  # a trial holds out validation data, which the winning config trains on
            guarantee = replace(guarantee, steps=None, sample_rate=None)
        if not (found := self.audit.differences(guarantee, self.run.settings)):
            return ""
        listed = "; ".join(found[:_MOST_DIFFERENCES]) + "; and more" * (len(found) > _MOST_DIFFERENCES)
        return f"The audit in this folder is of other training than this run. In the audit, {listed}."


def read_folder(folder: Path) -> Evidence:
    if not folder.is_dir():
        raise PrivacyError(f"{folder} is not a folder. Give the one that `run`, `tune` or a CSVLogger wrote to.")
    sweep, audit = read_if_present(folder / "tune.json", read_sweep), read_if_present(folder / "audit.json", read_audit)
    if sweep and sweep.best_run:
        evidence = Evidence(_run(sweep.best_run, folder / "best.yaml"), sweep, audit)
    else:
        evidence = Evidence(_run(folder, folder / "config.yaml"), sweep, audit)
    if not any(evidence):
        inside = sorted(path.parent for depth in ("*", "*/*") for path in folder.glob(f"{depth}/metrics.csv"))
        hint = f"Did you mean {inside[-1]}?" if inside else "Give a folder that `run`, `tune` or a CSVLogger wrote."
        raise PrivacyError(f"{folder} holds none of {', '.join(_KNOWN_FILES)}. {hint}")
    return evidence


def _run(folder: Path, config: Path) -> RunEvidence | None:
    history = read_if_present(folder / "metrics.csv", read_history)
    latest = history.latest if history else {}
    guarantee, result = read_guarantee(folder, latest)
    if guarantee is None and history is None:
        return None
    numbers = {name: float(value) for name, value in (latest | result).items() if type(value) in (int, float)}
    finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
    return RunEvidence(
        guarantee=guarantee,
        history=history or History(),
        figures={name: value for name, value in finite.items() if name.startswith(("val", "test"))},
        noised_figures={
            name: (value, numbers[f"{name}_error"])
            for name, value in finite.items()
            if name.startswith("private_") and f"{name}_error" in numbers
        },
        settings=read_if_present(config, read_settings) or {},
        synthetic=result.get("synthetic") is True,
        tests_on_protected_units=result.get("test_metrics_private") is False,
    )
