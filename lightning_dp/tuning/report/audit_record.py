"""Reads audit.json, and tells whether it is about the run beside it."""

import math
from dataclasses import dataclass
from pathlib import Path

from lightning_dp.accounting.budget import rounded_up
from lightning_dp.auditing.result import AUDIT_FORMAT
from lightning_dp.tuning.report.fields import as_epsilon, as_number
from lightning_dp.tuning.report.guarantee import Guarantee

_NEVER_AUDITED = "PrivacyBudget ledger"


@dataclass(frozen=True)
class Audit:
    """What audit.json says. Older files lack the fields that may be None."""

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
    steps: int | None
    sample_rate: float | None
    noise_multiplier: float | None
    settings: dict[str, str]

    @property
    def has_claim(self) -> bool:
        return self.claimed < math.inf

    @property
    def could_refute(self) -> bool:
        return self.ceiling > self.claimed

    def differences(self, run: Guarantee | None, settings: dict[str, str]) -> list[str]:
        """What shows that the audit was not of this run. Whatever either side has not recorded is passed over."""
        pairs: dict[str, tuple[object, object]] = {}
        if run and not self._claims_as(run):
            pairs["ε"] = rounded_up(self.claimed), rounded_up(run.epsilon)
        if run and self.steps and run.steps and self.steps not in (run.steps, run.planned_steps):
            pairs["steps"] = self.steps, run.steps
        if run and self.sample_rate and run.sample_rate and not _close(self.sample_rate, run.sample_rate):
            pairs["q"] = f"{self.sample_rate:.4g}", f"{run.sample_rate:.4g}"
        if self.settings and settings:
            names = [name for name in self.settings | settings if name != _NEVER_AUDITED]
            pairs |= {name: (self.settings.get(name, "unset"), settings.get(name, "unset")) for name in names}
        return [f"{name} is {audited}, not {ran}" for name, (audited, ran) in pairs.items() if audited != ran]

    def _claims_as(self, run: Guarantee) -> bool:
        """Canaries raise N and so lower a default δ. That moves σ under a budget, and else ε, but never both."""
        same_noise = self.noise_multiplier is not None and self.noise_multiplier == run.noise_multiplier
        return same_noise or any(_close(self.claimed, epsilon) for epsilon in (run.epsilon, run.planned_epsilon or 0))


def read_audit(path: Path) -> Audit:
    audit = AUDIT_FORMAT.read(path, dict)
    return Audit(
        lower_bound=float(audit["epsilon_lower_bound"]),
        claimed=as_epsilon(audit["epsilon"]),
        delta=as_number(audit["delta"]),
        confidence=float(audit["confidence"]),
        canaries=int(audit["canaries"]),
        guesses=int(audit["guesses"]),
        correct=int(audit["correct"]),
        passed=audit["passed"] is True,
        statement=str(audit["statement"]),
        ceiling=as_epsilon(audit.get("ceiling")),
        steps=audit.get("steps") and int(audit["steps"]),
        sample_rate=audit.get("sample_rate") and float(audit["sample_rate"]),
        noise_multiplier=audit.get("noise_multiplier"),
        settings=dict(audit.get("settings", {})),
    )


def _close(one: float, other: float) -> bool:
    """Calibration comes within 0.5% of a budget, and an audit keeps q to 1 part in at least 100."""
    return math.isclose(one, other, rel_tol=0.01)
