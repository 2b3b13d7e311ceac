"""The classifier: a backbone, centred unit-length features, and a linear head."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from lightning_dp import DPStrategy, fix_model, private_mean

from ..errors import require
from .backbones import DINOV2_SMALL, SMALL_CNN, Backbone
from .metrics import ScreeningMetrics

REFERABLE_GRADE = 2
# Against the bias's input of 1, so that the bias takes a small part of each example's clipped gradient.
FEATURE_NORM = 3.0

Batch = tuple[torch.Tensor, torch.Tensor]


class RetinopathyClassifier(L.LightningModule):
    """Gives the logit of referable disease (grade 2 or more) for uint8 RGB images from `load_image`.

    Args:
        backbone: A model name from timm, or `small_cnn`. By default DINOv2-small, or `small_cnn` on synthetic images.
        finetune: Train the backbone too. `small_cnn` is always trained.
        pretrained: Start a timm backbone from its published weights.
        image_size: The side of an image in pixels. By default 224, or 64 for `small_cnn`.
        learning_rate: For the head. Both rates fall linearly to zero.
        backbone_learning_rate: By default 1e-4, or 0.02 for `small_cnn`.
        centre_budget_share: The share of the privacy budget that pays for the mean feature vector.
        synthetic: Whether the images are synthetic. `lightning-dp run` takes it from the data module.
    """

    centre: torch.Tensor

    def __init__(
        self,
        backbone: str | None = None,
        finetune: bool = False,
        pretrained: bool = True,
        image_size: int | None = None,
        learning_rate: float = 0.05,
        backbone_learning_rate: float | None = None,
        centre_budget_share: float = 0.08,
        synthetic: bool = False,
    ) -> None:
        super().__init__()
        if backbone is None:
            backbone = SMALL_CNN if synthetic else DINOV2_SMALL
        small = backbone == SMALL_CNN
        finetune = finetune or small
        if image_size is None:
            image_size = 64 if small else 224
        if backbone_learning_rate is None:
            backbone_learning_rate = 0.02 if small else 1e-4
        require(16 <= image_size <= 1024, "model.image_size", image_size, "from 16 to 1,024")
        require(0 < learning_rate < math.inf, "model.learning_rate", learning_rate, "above 0")
        require(
            0 < backbone_learning_rate < math.inf, "model.backbone_learning_rate", backbone_learning_rate, "above 0"
        )
        require(0 < centre_budget_share < 1, "model.centre_budget_share", centre_budget_share, "above 0 and below 1")
        self.save_hyperparameters()  # after the defaults are settled, so that a checkpoint names its backbone

        self.finetune = finetune
        self.image_size = image_size
        self.backbone = fix_model(Backbone(backbone, image_size, pretrained)).requires_grad_(finetune)
        self.register_buffer("centre", torch.zeros(self.backbone.width))
        self.head = nn.Linear(self.backbone.width, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.metrics = ScreeningMetrics()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classify(self.embed(images))

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.backbone(images.to(self.backbone.mean.device)), dim=1)

    def classify(self, features: torch.Tensor) -> torch.Tensor:
        # All retinas look much alike. Uncentred, that shared part would use up each example's clipped gradient.
        return self.head(FEATURE_NORM * F.normalize(features.to(self.centre) - self.centre, dim=1)).squeeze(1)

    @contextlib.contextmanager
    def embedding_on(self, device: torch.device) -> Iterator[None]:
        """Let `embed` run for inference during `setup`, before the Trainer has moved the model."""
        self.backbone.to(device).eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.backbone.to(self.device).train()

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        features = self.trainer.datamodule.training_features  # type: ignore[attr-defined]
        if isinstance(self.trainer.strategy, DPStrategy):
            mean = private_mean(self.trainer, features, bound=1.0, budget_share=self.hparams["centre_budget_share"])
        else:
            mean = features.mean(dim=0)
        # The true mean is inside the unit ball. On a small set, noise can carry the estimate far outside it.
        self.centre.copy_(mean / mean.norm().clamp(min=1))

    def training_step(self, batch: Batch) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(*self._logits_and_targets(batch))

    def validation_step(self, batch: Batch) -> None:
        self.metrics.update(*self._logits_and_targets(batch))

    def test_step(self, batch: Batch) -> None:
        self.metrics.update(*self._logits_and_targets(batch))

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.metrics.finish("val"))

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.metrics.finish("test"))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = [{"params": self.head.parameters(), "lr": self.hparams["learning_rate"]}]
        if self.finetune:
            groups.append({"params": self.backbone.parameters(), "lr": self.hparams["backbone_learning_rate"]})
        optimizer = torch.optim.Adam(groups)
        steps = max(1, self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The file holds every weight, so loading it need not download any.
        checkpoint["hyper_parameters"] = {**self.hparams, "pretrained": False}

    def _logits_and_targets(self, batch: Batch) -> Batch:
        inputs, grades = batch
        logits = self.classify(inputs) if inputs.ndim == 2 else self(inputs)  # a frozen backbone has run already
        return logits, (grades >= REFERABLE_GRADE).to(logits.dtype)
