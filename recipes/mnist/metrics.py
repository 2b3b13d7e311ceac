"""The figures reported for held-out digits."""

import warnings

import torch
from torch import nn
from torchmetrics.classification import MulticlassAUROC, MulticlassConfusionMatrix


class DigitMetrics(nn.Module):
    """Accuracy, and the AUROC of each class against the rest, averaged over the classes that occur."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.aurocs = MulticlassAUROC(classes, average=None)
        self.confusion = MulticlassConfusionMatrix(classes)

    def update(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        self.aurocs.update(logits.float().softmax(dim=1), labels)
        self.confusion.update(logits, labels)

    def finish(self, prefix: str) -> dict[str, torch.Tensor | float]:
        """The figures since the last call."""
        confusion = self.confusion.compute()
        occurs = confusion.sum(dim=1) > 0
        with warnings.catch_warnings():  # torchmetrics warns of the classes that do not occur, and scores them as 0.
            warnings.filterwarnings("ignore", "No (positive|negative) samples")
            auroc = self.aurocs.compute()[occurs].mean() if occurs.sum() > 1 else torch.nan
        self.aurocs.reset()
        self.confusion.reset()
        return {f"{prefix}_accuracy": confusion.diag().sum() / confusion.sum(), f"{prefix}_auroc": auroc}
