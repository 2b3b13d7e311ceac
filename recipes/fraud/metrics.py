"""The figures reported for held-out rows. Accuracy is not one: with rare positives, flagging nothing scores well."""

import torch
from torch import nn
from torchmetrics import CatMetric
from torchmetrics.functional.classification import binary_auroc, binary_average_precision


class RankingMetrics(nn.Module):
    """AUROC and average precision. Both are NaN unless both classes were seen."""

    def __init__(self) -> None:
        super().__init__()
        self.logits, self.labels = CatMetric(nan_strategy="disable"), CatMetric()

    def update(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        self.logits.update(logits)
        self.labels.update(labels)

    def finish(self, prefix: str) -> dict[str, float]:
        """The figures since the last call."""
        # In fp32, the sigmoid would tie the surest frauds at 1.
        scores, labels = self.logits.compute().cpu().double().sigmoid(), self.labels.compute().cpu().long()
        self.logits.reset()
        self.labels.reset()
        defined = labels.any() and not labels.all()
        return {
            f"{prefix}_{name}": float(metric(scores, labels)) if defined else torch.nan
            for name, metric in (("auroc", binary_auroc), ("average_precision", binary_average_precision))
        }
