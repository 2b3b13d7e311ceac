"""How well a private gradient points along the true one, over a grid of C and σ. None of this is private."""

import math
from dataclasses import replace
from typing import Any

import lightning as L
import torch
from torch import Tensor

from lightning_dp.tuning.experiment import Candidate, Experiment, StopProbe

_CLIP_FACTORS = (0.01, 0.1, 0.3, 1, 3, 10, 100)
_NOISE_FACTORS = (0, 0.25, 0.5, 1, 2, 4)
#: When weights are taken, as shares of the run. At the start all gradients are alike, and at the end they cancel.
_MOMENTS = (0.05, 0.15, 0.3)
_NO_CLIPPING = 1e15
_DRAWS = 16

Weights = dict[str, Tensor]


def cosine_grid(experiment: Experiment, settings: Candidate, sigma: float) -> dict[str, Any]:
    """Each cosine is a mean over a few moments of a run with `settings`, and over draws of the noise."""
    snapshots = _WeightSnapshots()
    experiment.observe(experiment.noiseless(settings, snapshots))

    def probe(clip_norm: float) -> _GradientProbe:
        observer = _GradientProbe(snapshots.weights)
        experiment.observe(experiment.noiseless(replace(settings, max_grad_norm=clip_norm), observer))
        return observer

    clip_norms, sigmas = _around(settings.max_grad_norm, _CLIP_FACTORS), _around(sigma, _NOISE_FACTORS)
    exact, rows = probe(_NO_CLIPPING), []
    for clip_norm in clip_norms:
        noise = torch.tensor(sigmas, dtype=torch.float64) * clip_norm / exact.batch_size
        pairs = zip(probe(clip_norm).gradients, exact.gradients, strict=False)
        rows.append(torch.stack([mean_cosines(*pair, noise) for pair in pairs]).mean(dim=0).tolist())
    return {"clip_norms": clip_norms, "noise_multipliers": sigmas, "cosines": rows}


def try_one_step(experiment: Experiment) -> None:
    """Take one step through the private engine, so that a model which it refuses is refused at once."""
    experiment.observe(experiment.noiseless(experiment.start, _GradientProbe([{}])))


def mean_cosines(clipped: Tensor, exact: Tensor, noise: Tensor) -> Tensor:
    """The cosine between `exact` and `clipped` plus Gaussian noise, for each standard deviation in `noise`."""
    clipped, exact, generator = clipped.double(), exact.double(), torch.Generator().manual_seed(0)
    cosines = []
    for _ in range(_DRAWS):
        draw = torch.randn(len(exact), generator=generator).double()
        along = clipped @ exact + noise * (draw @ exact)
        squared = clipped @ clipped + 2 * noise * (draw @ clipped) + noise**2 * (draw @ draw)
        cosines.append(along / (squared.sqrt() * exact.norm()).clamp(min=torch.finfo().tiny))
    return torch.stack(cosines).clamp(-1, 1).mean(dim=0)


class _WeightSnapshots(L.Callback):
    """Copies the trainable weights at each of `_MOMENTS`."""

    def __init__(self) -> None:
        self.weights: list[Weights] = []

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step >= math.ceil(_MOMENTS[len(self.weights)] * trainer.estimated_stepping_batches):
            self.weights.append(
                {name: p.detach().clone() for name, p in pl_module.named_parameters() if p.requires_grad}
            )
        if len(self.weights) == len(_MOMENTS):
            raise StopProbe


class _GradientProbe(L.Callback):
    """Takes one step's gradient at each of the given weights."""

    def __init__(self, weights: list[Weights]) -> None:
        self._weights = weights
        self.gradients: list[Tensor] = []
        self.batch_size = 1.0

    @torch.no_grad()
    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        for name, values in self._weights[len(self.gradients)].items():
            pl_module.get_parameter(name).copy_(values)

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        self.gradients.append(torch.cat([p.grad.flatten().cpu() for p in pl_module.parameters() if p.grad is not None]))
        report = trainer.strategy.report()  # type: ignore[attr-defined]
        self.batch_size = report.sample_rate * report.units
        if len(self.gradients) == len(self._weights):
            raise StopProbe


def _around(value: float, factors: tuple[float, ...]) -> list[float]:
    return [float(f"{value * factor:.3g}") for factor in factors]
