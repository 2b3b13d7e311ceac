"""The figures reported for held-out images."""

import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC, BinarySensitivityAtSpecificity, BinaryStatScores
from torchmetrics.classification import MulticlassCohenKappa as Kappa

from .photographs import GRADES, REFERABLE_GRADE


def median_grade(logits: torch.Tensor) -> torch.Tensor:
    """It is referable just when the probability of referable disease is above one half."""
    return (logits > 0).sum(dim=1)


class ScreeningMetrics(nn.Module):
    """How well referable disease is found, and the five grades told apart. What is undefined is NaN."""

    def __init__(self, specificity: float) -> None:
        super().__init__()
        self.auroc = BinaryAUROC()
        self.counts = BinaryStatScores()
        self.at_specificity = BinarySensitivityAtSpecificity(specificity)
        self.kappa = Kappa(len(GRADES), weights="quadratic")

    def update(self, logits: torch.Tensor, grades: torch.Tensor) -> None:
        """`logits` are those of a grade of at least 1, 2, 3 and 4."""
        probability = logits[:, REFERABLE_GRADE - 1].float().sigmoid()
        for metric in (self.auroc, self.counts, self.at_specificity):
            metric.update(probability, (grades >= REFERABLE_GRADE).long())
        self.kappa.update(median_grade(logits), grades)

    def finish(self, prefix: str) -> dict[str, torch.Tensor | float]:
        """The figures since the last call."""
        tp, fp, tn, fn, _ = self.counts.compute()
        has_both = tp + fn and tn + fp  # With one class only, torchmetrics gives 0, which would read as a result.
        figures = {
            "auroc": self.auroc.compute() if has_both else torch.nan,
            "accuracy": (tp + tn) / (tp + fp + tn + fn),
            "sensitivity": tp / (tp + fn),
            "specificity": tn / (tn + fp),
            "sensitivity_at_specificity": self.at_specificity.compute()[0] if has_both else torch.nan,
            "quadratic_kappa": self.kappa.compute(),
        }
        for metric in (self.auroc, self.counts, self.at_specificity, self.kappa):
            metric.reset()
        return {f"{prefix}_{name}": value for name, value in figures.items()}
