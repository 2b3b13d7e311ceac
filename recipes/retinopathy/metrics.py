"""The figures reported for held-out images."""

import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC, BinaryStatScores


class ScreeningMetrics(nn.Module):
    """AUROC, and accuracy, sensitivity and specificity at a probability of one half. What is undefined is NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.auroc = BinaryAUROC()
        self.counts = BinaryStatScores()

    def update(self, logits: torch.Tensor, referable: torch.Tensor) -> None:
        for metric in (self.auroc, self.counts):
            metric.update(logits.float().sigmoid(), referable.long())

    def finish(self, prefix: str) -> dict[str, torch.Tensor | float]:
        """The figures since the last call."""
        tp, fp, tn, fn, _ = self.counts.compute()
        figures = {
            # With one class only, torchmetrics gives an AUROC of 0, which would read as a result.
            "auroc": self.auroc.compute() if tp + fn and tn + fp else torch.nan,
            "accuracy": (tp + tn) / (tp + fp + tn + fn),
            "sensitivity": tp / (tp + fn),
            "specificity": tn / (tn + fp),
        }
        self.auroc.reset()
        self.counts.reset()
        return {f"{prefix}_{name}": value for name, value in figures.items()}
