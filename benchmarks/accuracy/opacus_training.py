"""Trains a recipe's model with Opacus' own engine, Poisson loader, optimizer and accountant."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from opacus import PrivacyEngine
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.accuracy.opacus_layers import UnitLayers
from benchmarks.accuracy.tasks import Batch, Task
from benchmarks.contenders import _Reduce
from lightning_dp import PrivacyUnits

#: Opacus adds its error bound to ε. Its default of 0.01 would cost it 2% of the smallest budget.
RELATIVE_ERROR = 0.003
PHYSICAL_BATCH = 1024
CHECKED_UNITS = 16

#: σ, the sample rate and the number of steps.
Releases = tuple[float, float, int]


class Population:
    """Serves units in groups of one shape, so that none is padded to the size of the largest."""

    def __init__(self, dataset: Dataset, task: Task) -> None:
        if not isinstance(dataset, PrivacyUnits):
            dataset = PrivacyUnits(dataset, np.arange(len(dataset)))
        self.tensors, self.rows, self.starts = dataset.dataset.tensors, dataset.rows, dataset.starts[:-1]
        self.heights = np.diff(dataset.starts)
        if self.heights.max() > (dataset.max_rows_per_unit or np.inf):
            raise SystemExit("A unit has more rows than the recipe draws in a step, so the two sides would differ.")
        lengths = task.row_lengths(self.tensors).log2().ceil().long().numpy()[self.rows[self.starts]]
        self.shapes = np.unique(np.stack([self.heights, lengths]), axis=1, return_inverse=True)[1].ravel()

    def groups(self, units: np.ndarray) -> Iterator[tuple[int, Batch]]:
        """The number of units in each physical batch, and their rows."""
        for shape in np.unique(self.shapes[units]):
            alike = units[self.shapes[units] == shape]
            for group in np.array_split(alike, -(-len(alike) // PHYSICAL_BATCH)):
                rows = self.rows[self.starts[group, None] + np.arange(self.heights[group[0]])].ravel()
                yield len(group), [tensor.index_select(0, torch.from_numpy(rows)) for tensor in self.tensors]


def train(trainer: Trainer, task: Task, epsilon: float, clip_norm: float) -> tuple[float, float]:
    """Take over from a Trainer that has run the recipe's `setup` and built its optimizer. Returns ε and δ."""
    model: Any = trainer.lightning_module
    recipe_loader = trainer.datamodule.train_dataloader()
    population, layers = Population(recipe_loader.dataset, task), UnitLayers(model)
    units = len(population.starts)
    loader = DataLoader([(unit,) for unit in range(units)], recipe_loader.batch_size, collate_fn=_unit_numbers)

    # The preprocessing was a series of Gaussian releases on all units, which compose to one. Opacus pays for it too.
    precision = sum(mean.sigma**-2 for mean in trainer.strategy.record.ledger.means)
    paid = ((precision**-0.5, 1.0, 1),) if precision else ()
    delta = trainer.strategy.report().delta
    engine = PrivacyEngine(accountant="prv")
    engine.accountant.history = list(paid)
    sigma = _calibrate(epsilon, delta, paid, 1 / len(loader), trainer.max_epochs * len(loader))
    private_layers, optimizer, criterion, loader = engine.make_private(
        module=layers,
        optimizer=trainer.optimizers[0],
        criterion=_Reduce(),
        data_loader=loader,
        noise_multiplier=sigma,
        max_grad_norm=clip_norm,
        grad_sample_mode="ghost",
    )

    def backward(count: int, batch: Batch) -> None:
        optimizer.zero_grad()
        with layers.inside(model, count, len(batch[0])):
            criterion(task.row_losses(model, batch).view(count, -1).mean(1)).backward()

    for epoch in range(trainer.max_epochs):
        for index, (drawn,) in enumerate(loader):
            for place, (count, batch) in enumerate(population.groups(drawn.numpy())):
                if place:  # as Opacus' BatchMemoryManager does between physical batches
                    optimizer.signal_skip_step()
                    optimizer.step()
                backward(count, batch)
            model.optimizer_step(epoch, index, optimizer)
            for config in trainer.lr_scheduler_configs:
                config.scheduler.step()

    # On the trained weights, since at the first step they are zero and many mistakes would not show.
    for count, batch in population.groups(np.linspace(0, units - 1, CHECKED_UNITS, dtype=int)):
        backward(count, batch)
        private_layers.disable_hooks()
        _check_clipped_sum(model, count, batch, clip_norm)
        private_layers.enable_hooks()
    private_layers.remove_hooks()
    return _epsilon(engine.accountant.history, delta, epsilon), delta


def _unit_numbers(items: list[tuple[int]]) -> list[Tensor]:
    return [torch.tensor([unit for (unit,) in items])]


def _check_clipped_sum(model: Any, units: int, batch: Batch, clip_norm: float) -> None:
    """Opacus' sum must be that of the recipe's own `training_step`, taken row by row and clipped unit by unit."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    flat = nn.utils.parameters_to_vector
    expected = torch.zeros_like(flat(parameters))
    for rows in torch.arange(len(batch[0])).view(units, -1):
        loss = torch.stack([model.training_step([part[row, None] for part in batch]) for row in rows]).mean()
        gradient = flat(torch.autograd.grad(loss, parameters))
        expected += gradient * (clip_norm / gradient.norm()).clamp(max=1)
    if not (flat([p.grad for p in parameters]) - expected).norm() <= 1e-3 * expected.norm() + 1e-5 * clip_norm:
        raise SystemExit(
            "Opacus' gradient is not the recipe's. Bring the loss in benchmarks/accuracy/tasks.py in line."
        )


def _epsilon(history: list[Releases], delta: float, target: float) -> float:
    return _account(tuple(history), delta, RELATIVE_ERROR * target)


@cache
def _account(history: tuple[Releases, ...], delta: float, error: float) -> float:
    accountant = PRVAccountant()
    accountant.history = list(history)
    return float(accountant.get_epsilon(delta, eps_error=error))


def _calibrate(epsilon: float, delta: float, paid: tuple[Releases, ...], rate: float, steps: int) -> float:
    """Opacus' own search cannot start from a budget that is partly spent."""

    def excess(log_sigma: float) -> float:
        return np.log(_epsilon([*paid, (float(np.exp(log_sigma)), rate, steps)], delta, epsilon) / epsilon)

    high = np.log(8 * rate * steps**0.5 / epsilon + 1)
    while excess(high) > 0:
        high += 0.5
    low = high
    while excess(low) <= 0:
        low -= 0.5
    tolerance = 5e-4
    return float(np.exp(brentq(excess, low, high, xtol=tolerance) + tolerance))
