"""What the recipes' models have in common."""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler


class RecipeModule(L.LightningModule):
    """Tests as it validates, and logs `metrics.finish(prefix)` at the end of both."""

    metrics: Any

    def test_step(self, batch: Any) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.metrics.finish("val"), sync_dist=True)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.metrics.finish("test"), sync_dist=True)

    @property
    def planned_steps(self) -> float:
        return max(1, self.trainer.estimated_stepping_batches)

    def with_linear_decay(self, optimizer: torch.optim.Optimizer) -> OptimizerLRScheduler:
        """The learning rates fall to zero over the run, which averages out the last steps' noise."""
        steps = self.planned_steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
