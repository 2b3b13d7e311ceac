"""The figures reported for held-out rows."""

import torch
from torch import Tensor, nn
from torchmetrics import CatMetric
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from .labels import Target


class TableMetrics(nn.Module):
    """Accuracy and AUROC, with average precision for two classes; or a number's errors. NaN where one is undefined."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.scores, self.labels = CatMetric(nan_strategy="disable"), CatMetric(nan_strategy="disable")

    def update(self, scores: Tensor, labels: Tensor) -> None:
        self.scores.update(scores)
        self.labels.update(labels)

    def finish(self, prefix: str) -> dict[str, float]:
        """The figures since the last call."""
        # In fp32, the sigmoid would tie the surest rows at 1.
        scores, labels = self.scores.compute().cpu().double(), self.labels.compute().cpu().double()
        labels = labels.reshape(-1)  # torchmetrics squeezes a single row.
        scores = scores.reshape(len(labels), -1).squeeze(1)
        self.scores.reset()
        self.labels.reset()
        if self.target.task == "number":
            figures = _errors(scores * self.target.spread, labels * self.target.spread)
        else:
            figures = _of_two_classes(scores, labels) if scores.dim() == 1 else _of_classes(scores, labels)
        return {f"{prefix}_{name}": float(value) for name, value in figures.items()}


def _errors(predictions: Tensor, labels: Tensor) -> dict[str, Tensor | float]:
    errors, variance = predictions - labels, labels.var(correction=0)
    squared = errors.square().mean()
    return {"mae": errors.abs().mean(), "rmse": squared.sqrt(), "r2": 1 - squared / variance if variance else torch.nan}


def _of_two_classes(logits: Tensor, labels: Tensor) -> dict[str, Tensor | float]:
    """A row whose label is none of the model's classes counts as a wrong answer, here and below."""
    scores, is_positive = logits.sigmoid(), (labels == 1).long()
    is_defined = is_positive.any() and not is_positive.all()
    return {
        "auroc": binary_auroc(scores, is_positive) if is_defined else torch.nan,
        "average_precision": binary_average_precision(scores, is_positive) if is_defined else torch.nan,
        "accuracy": ((logits > 0) == labels).double().mean(),
    }


def _of_classes(logits: Tensor, labels: Tensor) -> dict[str, Tensor | float]:
    """AUROC is that of each class against the rest, averaged over the classes that occur."""
    chances, occurring = logits.softmax(dim=1), labels.long().unique()
    aurocs = [binary_auroc(chances[:, one], labels == one) for one in occurring if one >= 0 and len(occurring) > 1]
    return {
        "auroc": torch.stack(aurocs).mean() if aurocs else torch.nan,
        "accuracy": (logits.argmax(dim=1) == labels).double().mean(),
    }
