"""The classifier: fixed scattering features, centred and of fixed length, and a linear head."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from lightning_dp import Predictor, is_private, private_mean, private_whitening

from ..base import LabelledBatch, PrivateMetrics, RecipeModule
from ..errors import require
from ..npz import is_npz
from .archives import read_unlabelled
from .framing import deskew, frame
from .metrics import DigitMetrics
from .scattering import CELLS, CHANNELS, SIDE, Scattering
from .sources import find_pictures, read_picture

FEATURES = CHANNELS * CELLS**2
CHANNEL_GROUPS = 9
IMAGES_AT_ONCE = 16  # The wavelet responses of so few stay in the processor's cache.
# This is large beside the bias's input of 1, so that the bias takes a small part of each example's clipped gradient.
CENTRED_NORM = 4.0
# With fewer images, a private mean is mostly noise, and even an exact one gains little.
MIN_IMAGES_TO_CENTRE = 5000
WHITENED_DIRECTIONS = 16


class DigitClassifier(RecipeModule):
    """Gives the logits of each class for features from `embed`. Only the head is trained.

    Args:
        classes: The number of classes. It is a setting, because reading it from the labels would reveal a rare one.
        deskew: Centre each image and take out its slant. Turn it off where position or slant tells classes apart.
        learning_rate: For Adam. It falls linearly to zero.
        centre_budget_share: The share of the privacy budget that pays for the mean feature vector.
        private_metrics: `training` or `validation` logs noised figures on that data, for a tenth of the budget.
        whitening_budget_share: The share that pays for whitening the channels, or 0 to leave them as they are.
    """

    centre: torch.Tensor
    directions: torch.Tensor | None

    def __init__(
        self,
        classes: int = 10,
        deskew: bool = True,
        learning_rate: float = 0.05,
        centre_budget_share: float = 0.02,
        private_metrics: PrivateMetrics = None,
        whitening_budget_share: float = 0.0,
    ) -> None:
        super().__init__()
        require(2 <= classes <= 1000, "model.classes", classes, "from 2 to 1,000")
        require(0 < learning_rate < math.inf, "model.learning_rate", learning_rate, "above 0")
        require(0 < centre_budget_share < 1, "model.centre_budget_share", centre_budget_share, "above 0 and below 1")
        share = whitening_budget_share
        require(0 <= share < 1, "model.whitening_budget_share", share, "at least 0 and below 1")
        self.save_hyperparameters()
        self.classes = classes
        self.scattering = Scattering()
        self.register_buffer("centre", torch.zeros(FEATURES))
        self.register_buffer("directions", torch.zeros(WHITENED_DIRECTIONS, CHANNELS) if share else None)
        self.head = nn.Linear(FEATURES, classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.metrics = DigitMetrics(classes)

    def embed(self, images: np.ndarray) -> torch.Tensor:
        """A unit vector for each image of (n, height, width, channels), from that image alone, in half precision."""
        features = torch.empty(len(images), FEATURES, dtype=torch.float16)
        for start in range(0, len(images), IMAGES_AT_ONCE):
            chunk = slice(start, start + IMAGES_AT_ONCE)
            features[chunk] = self._embed_grey(torch.from_numpy(images[chunk].mean(axis=3, dtype=np.float32)))
        return features

    def _embed_grey(self, images: torch.Tensor) -> torch.Tensor:
        framed = frame(images.to(self.centre))
        maps = self.scattering(deskew(framed) if self.hparams["deskew"] else framed)
        # Second-order channels are far weaker than the others, and the noise is the same for all.
        return F.normalize(F.group_norm(maps, CHANNEL_GROUPS, eps=1e-10).flatten(1)).half()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # Uncentred, what all digits share would use up each example's clipped gradient.
        centred = features.to(self.centre) - self.centre
        if self.directions is not None:
            maps = centred.unflatten(1, (CHANNELS, -1))
            centred = (maps - self.directions.T @ (self.directions @ maps)).flatten(1)
        return self.head(CENTRED_NORM * F.normalize(centred))

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        features = self.trainer.datamodule.training_features  # type: ignore[attr-defined]
        if len(features) < MIN_IMAGES_TO_CENTRE:
            return
        if is_private(self.trainer):
            self.centre.copy_(private_mean(self.trainer, features, 1.0, self.hparams["centre_budget_share"]))
            if self.directions is not None:
                share, channels = self.hparams["whitening_budget_share"], self._channels_of_one_cell(features)
                self.directions.copy_(
                    private_whitening(self.trainer, channels, 1, share, WHITENED_DIRECTIONS).directions
                )
        else:
            self.centre.copy_(features.mean(dim=0))

    def _channels_of_one_cell(self, features: torch.Tensor) -> torch.Tensor:
        """One vector for each image. With a known seed, removing one image would move the cells of all after it."""
        random = np.random.default_rng(self.trainer.strategy.unsafe_seed)  # type: ignore[attr-defined]
        cells = torch.from_numpy(random.integers(CELLS**2, size=len(features)))
        columns = cells[:, None] + torch.arange(0, FEATURES, CELLS**2)
        return features.gather(1, columns) - self.centre.cpu()[columns]

    def training_step(self, batch: LabelledBatch) -> torch.Tensor:
        return F.cross_entropy(*self.scores(batch))

    def scores(self, batch: LabelledBatch) -> LabelledBatch:
        features, labels = batch
        return self(features), labels

    def configure_optimizers(self) -> OptimizerLRScheduler:
        adam = torch.optim.Adam(self.head.parameters(), self.hparams["learning_rate"])
        return self.with_linear_decay(adam)

    def predictor(self) -> Predictor:
        return Predictor(
            lambda images: self(self._embed_grey(images)).softmax(dim=1),
            (torch.zeros(2, SIDE, SIDE, device=self.device),),
            f"It takes grey images as float32 of shape (n, {SIDE}, {SIDE}), in any range and either polarity, and "
            "gives the probability of each class.",
        )

    def predict_file(self, path: Path) -> pd.DataFrame:
        """The likeliest class, and each one's probability, for an .npz, an image or a folder of images."""
        if is_npz(path):
            array, images = read_unlabelled(path)
            names = [f"{array}[{index}]" for index in range(len(images))]
            batches = iter(np.array_split(images, math.ceil(len(images) / IMAGES_AT_ONCE)))
        else:
            files = find_pictures(path)
            names, batches = list(files), (read_picture(file)[None] for file in files.values())
        with torch.no_grad():
            probabilities = torch.cat([self(self.embed(batch)).softmax(dim=1) for batch in batches]).cpu().numpy()
        columns = {f"probability_{label}": column for label, column in enumerate(probabilities.T)}
        return pd.DataFrame({"image": names, "prediction": probabilities.argmax(axis=1), **columns})
