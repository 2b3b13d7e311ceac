"""What an audit found, as numbers and in words."""

import math
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from lightning_dp.accounting.budget import rounded_up
from lightning_dp.files import Format
from lightning_dp.text import rounded_down

AUDIT_FORMAT = Format(version=1)


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found. Its `str` is a statement to publish beside the run's own.

    With probability `confidence`, the run's true ε at `delta` is at least `epsilon_lower_bound`.

    Example:
        ```python
        result = audit(trainer, model, train_loader)
        print(result.epsilon_lower_bound, result.epsilon)
        ```
    """

    epsilon_lower_bound: float
    epsilon: float  # the claim of the audited run
    delta: float
    confidence: float
    canaries: int
    guesses: int
    correct: int
    assumption_free_lower_bound: float  # weaker, but true of a mechanism of any kind
    ceiling: float  # the lower bound, had every guess been correct
    steps: int
    sample_rate: float
    noise_multiplier: float | None  # the first σ

    @property
    def passed(self) -> bool:
        """Whether the claim stands. A claim of ε = ∞ always does."""
        return self.epsilon_lower_bound <= self.epsilon

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: an infinite claim is None."""
        claim = self.epsilon if math.isfinite(self.epsilon) else None
        verdict = {"epsilon": claim, "passed": self.passed, "statement": str(self)}
        return AUDIT_FORMAT.stamp(asdict(self) | verdict)

    def __str__(self) -> str:
        bound = f"ε ≥ {rounded_down(self.epsilon_lower_bound)} with {self.confidence:.0%} confidence"
        claim = f"the claimed ε = {rounded_up(self.epsilon)} at δ = {self.delta:.3g}"
        if self.epsilon == math.inf:
            headline = f"NOT PRIVATE: the run claims no finite ε, and the audit shows {bound}."
        elif not self.passed:
            headline = f"AUDIT FAILED: {bound}, which is above {claim}. Do not rely on that claim."
        elif self.ceiling <= self.epsilon:
            headline = f"Audit inconclusive: {bound}, but it could not have refuted {claim}. Use more canaries."
        else:
            headline = f"Audit passed: {bound}, which is consistent with {claim}."
        details = (
            f"Each of {self.canaries:,} canaries was in the data by a fair coin, for {self.steps:,} steps at "
            f"q = {self.sample_rate:.4g}. Of the {self.guesses:,} that the noised gradients pointed to, "
            f"{self.correct:,} were in; chance gives half, and all would show ε ≥ {rounded_down(self.ceiling)}. "
            "The bound takes the run for Poisson sampling with Gaussian noise of unknown size. With no assumption, "
            f"ε ≥ {rounded_down(self.assumption_free_lower_bound)}. An audit can refute a claim, but not prove it."
        )
        return f"{headline}\n{textwrap.fill(details, 110, initial_indent='  ', subsequent_indent='  ')}"
