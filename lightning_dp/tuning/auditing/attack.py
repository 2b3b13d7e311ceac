"""The attacker. It sees the noised gradients and the claimed plan, and never which canaries are in or were sampled."""

import numpy as np

from lightning_dp.accounting import Plan
from lightning_dp.accounting.gaussian import Floats, privacy_loss
from lightning_dp.tuning.auditing.bounds import Mechanism

# Of the canaries that a run would sample if all were in. More would dilute the evidence; fewer would cap the bound.
_GUESSED_SHARE = 0.1
_LEAST_NOISE = 1e-30


class Attack:
    """Scores each canary by the log likelihood ratio of "in" to "out", summed over steps."""

    def __init__(self, plan: Plan, canaries: int) -> None:
        self._plan = plan
        self._scores = np.zeros(canaries)
        self._sigmas: list[float] = []
        self.steps = 0

    def observe(self, gradients: Floats) -> None:
        """One step's gradients, as [layer, used or unused weight, canary]."""
        sigma = self._plan.schedule.sigma(self.steps) or 1.0  # with no noise, any σ ranks the canaries alike
        # Measuring the noise follows the clip norm as it moves, and keeps the test sharp if the noise is too small.
        noise = np.sqrt(np.mean(gradients[:, 1] ** 2, axis=1, keepdims=True)).clip(_LEAST_NOISE)
        standardised = (gradients[:, 0] / noise).sum(0) / np.sqrt(len(gradients))
        with np.errstate(divide="ignore"):  # at a sample rate of 1
            self._scores += privacy_loss(sigma * standardised, sigma, self._plan.sample_rate)
        self._sigmas.append(sigma)
        self.steps += 1

    @property
    def mechanism(self) -> Mechanism:
        return Mechanism(self._plan.sample_rate, np.array(self._sigmas))

    def guesses(self) -> np.ndarray:
        """The canaries most likely to be in. How many follows from the plan alone."""
        mechanism = self.mechanism
        ever_sampled = 1 - (1 - mechanism.rate) ** len(mechanism.sigmas)
        count = max(1, round(_GUESSED_SHARE * ever_sampled * len(self._scores)))
        return np.argsort(-self._scores, kind="stable")[:count]
