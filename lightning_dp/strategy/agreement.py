"""Processes' shares are disjoint only if a position means the same unit in each. This checks what can be checked.

What is exchanged goes only to processes that hold the same data.
"""

import hashlib
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import distributed

from lightning_dp._compat import lightning_internals
from lightning_dp.callbacks import (
    AdaptiveClipping,
    AutomaticClipping,
    InitialClipNorm,
    LayerNoise,
    NoiseDecay,
    PrivacyBudget,
)
from lightning_dp.callbacks.base import RepeatedRelease
from lightning_dp.data.fingerprint import alike, fingerprint
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.errors import PrivacyError
from lightning_dp.strategy.settings import Settings

_CLIPPING = {
    AdaptiveClipping: ["tracking"],
    AutomaticClipping: ["stability"],
    InitialClipNorm: ["search"],
    LayerNoise: ["groups", "clip_norms", "shares"],
}
_NOISE = {NoiseDecay: ["decay"], PrivacyBudget: ["budget"], RepeatedRelease: ["request"]}


def refuse_disagreement(trainer: Trainer, settings: Settings, loader: PoissonLoader) -> None:
    population = loader.population
    terms = {
        "number of training examples": population.size,
        "training subset": [_digest(population.rows.indices), _digest(population.starts)],
        "batch size": loader.process_batch_size,
        "clipping": (settings.max_grad_norm, _policies(trainer, _CLIPPING)),
        "noise": (settings.noise_multiplier, settings.bands, _policies(trainer, _NOISE)),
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


def _policies(trainer: Trainer, attributes: dict[Any, list[str]]) -> list[Any]:
    callbacks = lightning_internals.callbacks(trainer)
    return [
        [getattr(c, name) for c in callbacks if isinstance(c, kind) for name in names]
        for kind, names in attributes.items()
    ]


def _digest(array: np.ndarray | None) -> str | None:
    return None if array is None else hashlib.sha256(array.tobytes()).hexdigest()
