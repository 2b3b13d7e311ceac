"""What the recipes' models have in common."""

from typing import Any, Literal

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from lightning_dp import is_private

from .errors import require
from .private_metrics import private_metric

#: The data on which a recipe logs noised metrics, if any.
PrivateMetrics = Literal["training", "validation"] | None


class RecipeModule(L.LightningModule):
    """Tests as it validates, and logs `metrics.finish(prefix)` at the end of both."""

    metrics: Any
    classes = 2
    #: What `model.private_metrics` logs beside the loss.
    private_figure: Literal["accuracy", "auroc"] = "accuracy"

    def scores(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, one for each label if there are two classes, and the labels. A negative label is padding."""
        raise NotImplementedError

    @property
    def validates_privately(self) -> bool:
        """If so, the data module's validation loader must have the units of its train loader."""
        is_fit = self.trainer.state.fn == "fit"
        return is_fit and self.hparams.get("private_metrics") == "validation" and is_private(self.trainer)

    def configure_callbacks(self) -> list[L.Callback]:
        data = self.hparams.get("private_metrics")
        require(data in (None, "training", "validation"), "model.private_metrics", data, "training or validation")
        if data is None or not is_private(self.trainer) or self.trainer.state.fn != "fit":
            return []
        return [private_metric(data, self.private_figure, self.classes, self.trainer.max_epochs)]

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
