"""`bands`: noise that is correlated from step to step, so that later steps undo earlier noise."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import toeplitz
from torch import Tensor

from lightning_dp.core.noise import Noise
from lightning_dp.core.randomness import SecretRandom
from lightning_dp.engine.arithmetic import ieee_float32, product

# A cycle's noise is worked out this many numbers at a time: what stays in a CPU's cache, or keeps a GPU busy.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 18, 1 << 24


class BandedNoise(Noise):
    """The rows of C⁻¹Z, where C's first column is `weights`; see `accounting.bands`.

    Whoever has the history can subtract the noise, so it lives here only. Starting again without it cuts C into
    diagonal blocks, which keeps it banded and its columns no longer. The same accounting therefore holds.
    """

    def __init__(self, random: SecretRandom, weights: np.ndarray) -> None:
        super().__init__(random)
        bands = len(weights)
        two_cycles = np.tril(toeplitz(np.pad(weights, (0, bands))))
        self._from_fresh = np.linalg.inv(two_cycles[bands:, bands:])
        self._from_last = -self._from_fresh @ two_cycles[bands:, :bands]
        self._covariance = np.zeros((bands, bands))
        self._cycle: Tensor | None = None
        self._steps = 0

    def __getstate__(self) -> None:
        raise TypeError("The history of correlated noise is secret, and cannot be saved or copied.")

    def add(self, segments: list[Tensor], stds: Tensor, then_scale: float) -> float:
        sizes, row = list(map(len, segments)), self._steps % len(self._covariance)
        if self._cycle is None:
            self._cycle = segments[0].new_zeros(len(self._covariance), sum(sizes))
        if row == 0:
            self._next_cycle(self._cycle)
        self._steps += 1
        for segment, noise, std in zip(segments, self._cycle[row].split(sizes), stds, strict=True):
            segment.addcmul_(noise, std).mul_(then_scale)
        return float(self._covariance[row, row]) ** 0.5

    def _next_cycle(self, cycle: Tensor) -> None:
        """All its steps at once, so that the history is read once in a cycle and not once in a step."""
        bands, step = len(cycle), torch.from_numpy(np.hstack([self._from_fresh, self._from_last]))
        step = step.to(cycle.dtype).to(cycle.device, non_blocking=cycle.is_cuda)
        with ieee_float32(), torch.autocast(cycle.device.type, enabled=False):
            for block in cycle.split((_CPU_BLOCK if cycle.is_cpu else _DEVICE_BLOCK) // bands, dim=1):
                fresh_and_last = F.pad(block, (0, 0, bands, 0))
                self.random.add_normal(fresh_and_last[:bands].view(-1), block.new_ones(()))
                block.copy_(product(step, fresh_and_last))
        carried = self._from_last @ self._covariance @ self._from_last.T
        self._covariance = self._from_fresh @ self._from_fresh.T + carried
