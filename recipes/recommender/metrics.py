"""The figures reported for held-out ratings."""

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC


class LikeMetrics(nn.Module):
    """AUROC over all users' ratings together, and accuracy at a probability of one half."""

    def __init__(self) -> None:
        super().__init__()
        self.scores = MetricCollection({"auroc": BinaryAUROC(), "accuracy": BinaryAccuracy()}, compute_groups=False)
        self.like_rate = MeanMetric()

    def update(self, logits: Tensor, liked: Tensor) -> None:
        self.scores.update(logits.float().sigmoid(), liked.long())
        self.like_rate.update(liked.float())

    def finish(self, prefix: str) -> dict[str, Tensor | float]:
        """The figures since the last call. With likes only, or none, AUROC is NaN and not torchmetrics' 0."""
        both_kinds = 0 < self.like_rate.compute() < 1
        auroc, accuracy = self.scores["auroc"].compute() if both_kinds else torch.nan, self.scores["accuracy"].compute()
        self.scores.reset()
        self.like_rate.reset()
        return {f"{prefix}_auroc": auroc, f"{prefix}_accuracy": accuracy}
