"""Processes' shares are disjoint only if a position means the same unit in each. This checks what can be checked.

What is exchanged goes only to processes that hold the same data.
"""

import hashlib
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import distributed

from lightning_dp.core import Policy
from lightning_dp.data.fingerprint import alike, fingerprint
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.errors import PrivacyError


def refuse_disagreement(trainer: Trainer, policy: Policy, loader: PoissonLoader) -> None:
    population = loader.population
    terms = {
        "number of training examples": population.size,
        "training subset": [_digest(population.rows.indices), _digest(population.starts)],
        "batch size": population.batch_size * trainer.accumulate_grad_batches,
        **policy.digests(),
    }
    everyone: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(everyone, (terms, fingerprint(population, trainer.strategy.root_device)))
    differences = [name for name, own in terms.items() if any(other[name] != own for other, _ in everyone)]
    samples = [sample for _, sample in everyone]
    if not all(alike(samples[0], sample) for sample in samples):
        differences.append("training data, or its order,")
    if differences:
        raise PrivacyError(
            f"The {differences[0]} differs between processes, so ε would be wrong. Give each the same whole dataset "
            "and settings, with seeded splits and sorted file lists. The strategy does the sharding."
        )


def _digest(array: np.ndarray | None) -> str | None:
    return None if array is None else hashlib.sha256(array.tobytes()).hexdigest()
