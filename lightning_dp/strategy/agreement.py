"""Processes' shares are disjoint only if a position means the same unit in each. This checks what can be checked.

What is exchanged goes only to processes that hold the same data.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, distributed

from lightning_dp.callbacks import AdaptiveClipping, NoiseDecay, PrivacyBudget
from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.examples import flatten
from lightning_dp.gradients.seeding import seeded
from lightning_dp.strategy.loader import PoissonLoader
from lightning_dp.strategy.population import Population
from lightning_dp.strategy.settings import Settings

_ROWS, _VALUES_PER_TENSOR = 32, 64
# Preprocessing may round differently on different machines.
_TOLERANCE = 0.02


def refuse_disagreement(trainer: Trainer, settings: Settings, loader: PoissonLoader) -> None:
    population = loader.population
    clipping, decay, budget = AdaptiveClipping.of(trainer), NoiseDecay.of(trainer), PrivacyBudget.of(trainer)
    terms = {
        "number of training examples": population.size,
        "training subset": [_digest(population.rows.indices), _digest(population.starts)],
        "batch size": loader.process_batch_size,
        "clipping": (settings.max_grad_norm, clipping and clipping.tracking),
        "noise": (settings.noise_multiplier, decay and decay.decay, budget and budget.budget),
    }
    sample, again = (_sample(population, trainer.strategy.root_device) for _ in range(2))
    everyone: list[Any] = [None] * trainer.world_size
    # Augmentation with a generator of its own makes rows incomparable.
    distributed.all_gather_object(everyone, (terms, sample if _alike(sample, again) else None))
    differences = [name for name, own in terms.items() if any(other[name] != own for other, _ in everyone)]
    samples = [sample for _, sample in everyone if sample is not None]
    if not all(_alike(samples[0], sample) for sample in samples):
        differences.append("training data, or its order,")
    if differences:
        raise PrivacyError(
            f"The {differences[0]} differs between processes, so ε would be wrong. Give each the same whole dataset "
            "and settings, with seeded splits and sorted file lists. The strategy does the sharding."
        )


def _digest(array: np.ndarray | None) -> str | None:
    return None if array is None else hashlib.sha256(array.tobytes()).hexdigest()


def _sample(population: Population, device: torch.device) -> list[np.ndarray]:
    leaves: list[Any] = []
    with seeded(0, device):
        for position in np.linspace(0, population.size - 1, _ROWS).astype(np.int64)[:, None]:
            flatten(population.rows.batch(position), leaves)
    flat = [leaf.detach().to_dense().flatten() for leaf in leaves if isinstance(leaf, Tensor)]
    return [
        values[:: len(values) // _VALUES_PER_TENSOR + 1].cpu().double().nan_to_num(0, 0, 0).numpy() for values in flat
    ]


def _alike(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(a) + 1e-6
        for a, b in zip(first, second, strict=True)
    )
