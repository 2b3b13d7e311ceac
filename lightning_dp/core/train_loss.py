"""Estimates the mean training loss from the noised tallies that steps have released. It reads nothing else."""

import numpy as np
from torch import Tensor

from lightning_dp.engine.losses import EXPONENTS, LOWEST_EXPONENT

#: The tally's part of each step's release. It raises the gradient's noise by 1/√(1 − share), which is under 1%.
LOSS_SHARE = 0.015

_SCALES = np.outer([1, -1], 2.0 ** (LOWEST_EXPONENT + np.arange(EXPONENTS)))
# In standard deviations: an entry that is sure to hold losses, and one next to it that is likely to.
_SURE, _LIKELY = 6.0, 1.5
# While a run doubles in length, an entry is expected to move by about this part of its value, or of the least value.
_DRIFT, _LEAST = 0.3, 0.003


class TrainLoss:
    """A Kalman filter follows each entry, so that a rare, large loss is averaged over more steps than a common one.

    The noise on an empty entry would be multiplied by its scale, so the sum stops at the largest loss that shows.
    """

    def __init__(self) -> None:
        self._unread: Tensor | None = None
        self._unread_steps, self._unread_variance, self._read_steps = 0, 0.0, 0
        self._estimate, self._variance = np.zeros_like(_SCALES), np.full_like(_SCALES, np.inf)
        #: For each period, the sum over its steps of the estimates, and that of their standard deviations.
        self._sums = {period: np.zeros((2, *_SCALES.shape)) for period in ("recent", "epoch")}
        self._steps = dict.fromkeys(self._sums, 0)

    def add(self, tally: Tensor, std: float) -> None:
        """One step's, divided by the expected batch size. It does not wait for the device."""
        self._unread = tally.clone() if self._unread is None else self._unread.add_(tally)
        self._unread_steps, self._unread_variance = self._unread_steps + 1, self._unread_variance + std**2

    def mean(self, period: str) -> float | None:
        """Over the steps since that period was restarted. None while noise hides every loss."""
        self._read()
        if not (steps := self._steps[period]):
            return None
        (means, errors), is_kept = self._sums[period] / steps, np.zeros_like(_SCALES, dtype=bool)
        for kept, row in zip(is_kept, means / errors.clip(min=1e-9), strict=True):
            if len(sure := np.flatnonzero(row > _SURE)):
                top = sure[-1] + 1
                while top < EXPONENTS and row[top] > _LIKELY:
                    top += 1
                kept[:top] = True
        return float((means * _SCALES)[is_kept].sum()) if is_kept.any() else None

    def restart(self, period: str) -> None:
        self._read()
        self._sums[period][:], self._steps[period] = 0, 0

    def _read(self) -> None:
        if self._unread is None:
            return
        steps, noise = self._unread_steps, self._unread_variance / self._unread_steps**2
        change = self._unread.cpu().double().numpy().reshape(_SCALES.shape) / steps - self._estimate
        self._read_steps += steps
        doubt = self._variance + (_DRIFT * (abs(self._estimate) + _LEAST)) ** 2 * steps / self._read_steps
        doubt += np.where(change**2 > _SURE**2 * (doubt + noise), change**2, 0)  # A jump shows at once.
        gain = 1 / (1 + noise / doubt)
        self._estimate, self._variance = self._estimate + gain * change, gain * noise
        for period in self._sums:
            self._sums[period] += steps * np.stack([self._estimate, np.sqrt(self._variance)])
            self._steps[period] += steps
        self._unread, self._unread_steps, self._unread_variance = None, 0, 0.0
