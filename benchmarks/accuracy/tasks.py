"""The four recipes as benchmark tasks, each with its loss written row by row, which Opacus needs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.accuracy.features import feeding_the_head
from lightning_dp.recipes.recommender import model as recommender
from lightning_dp.recipes.recommender.examples import Rated

Batch = Sequence[Tensor]


def _grading_losses(model: Any, batch: Batch) -> Tensor:
    features, grades = batch
    targets = (grades[:, None] >= model.thresholds).float()
    return (F.binary_cross_entropy_with_logits(model(features), targets, reduction="none") * model.loss_weights).sum(1)


def _fraud_losses(model: Any, batch: Batch) -> Tensor:
    numbers, buckets, labels, weights = batch
    return model.losses(model(numbers, buckets), labels, model.positive_weight) * weights


def _rating_losses(model: Any, batch: Batch) -> Tensor:
    width = int(_rating_counts(batch).max())
    rated, weights = Rated(*(part[:, :width] for part in batch[:-1])), batch[-1]
    prediction, margins = model.network(rated, rated), rated.margins.nan_to_num()
    degree = (recommender.SOFT_LABEL_SLOPE * (margins + recommender.HALF_POINT)).sigmoid()
    losses = F.binary_cross_entropy_with_logits(prediction.affinity, degree, reduction="none")
    calibration = F.binary_cross_entropy_with_logits(prediction.logit, (margins >= 0).float(), reduction="none")
    return ((losses + recommender.CALIBRATION_WEIGHT * calibration) * ~rated.margins.isnan()).sum(1) * weights


def _rating_counts(batch: Batch) -> Tensor:
    return (~Rated(*batch[:-1]).margins.isnan()).sum(1)


def _digit_losses(model: Any, batch: Batch) -> Tensor:
    features, labels = batch
    return F.cross_entropy(model(features), labels, reduction="none")


@dataclass(frozen=True)
class Task:
    recipe: str
    dataset: str
    #: The first one is tuned for, and drawn.
    metrics: tuple[str, ...]
    row_losses: Callable[[Any, Batch], Tensor]
    validation_fraction: float
    #: For each neighbour of the recipe's own settings.
    tuning_runs: int
    #: How much of each row is not padding. Opacus is given rows of like length together, which saves it time.
    row_lengths: Callable[[Batch], Tensor] = lambda batch: torch.ones(len(batch[0]))
    #: Takes the model and the data module, and saves time in training without changing it.
    shortcut: Callable[[Any, Any], AbstractContextManager] = lambda model, data: nullcontext()


TASKS = {
    task.recipe: task
    for task in (
        Task("retinopathy", "DeepDRiD", ("auroc",), _grading_losses, 0.25, 3),
        Task("fraud", "card table", ("average_precision", "auroc"), _fraud_losses, 0.25, 3),
        Task("recommender", "MovieTweetings", ("auroc",), _rating_losses, 0.1, 1, _rating_counts),
        Task("mnist", "MNIST", ("accuracy",), _digit_losses, 0.15, 1, shortcut=feeding_the_head),
    )
}
