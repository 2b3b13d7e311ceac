"""The detector: logistic regression on scaled numbers and hashed categories."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lightning_dp import is_private, private_mean
from lightning_dp.tables import Table

from ..base import PrivateMetrics, RecipeModule
from ..errors import RecipeError, require
from .columns import ROW_IDS
from .data import PaymentData
from .files import read_file
from .metrics import RankingMetrics
from .records import BUCKETS, NO_CATEGORY, Schema
from .scaling import ROUNDS, Scaling, default_budget_share

# The sizes of the inputs against each other decide how they share an example's clipped gradient.
NUMBER_SIZE, DISTANCE_SIZE, CATEGORY_SIZE = 0.5, 0.3, 0.5
TYPICAL_DISTANCE = 1.0
# Signed numbers are often strongly correlated, and a smaller weight on each averages their noise out.
SIGNED_DECAY_FACTOR = 3.0
# The precisions of a baseline's Gaussian priors on the weights, against the summed loss of all rows.
CATEGORY_PRIOR, NUMBER_PRIOR = 1.0, 0.25
INITIAL_LOGIT = -4.0  # From even odds, the first steps would all go to learning that fraud is rare.

#: Scaled numbers, category buckets, labels and weights.
PaymentBatch = tuple[Tensor, Tensor, Tensor, Tensor]


class FraudDetector(RecipeModule):
    """Gives the logit of the rare class. It takes its columns from a `PaymentData` in `setup`.

    Args:
        learning_rate: For AdamW. It falls linearly to zero.
        weight_decay: For AdamW. The weights of the signed numbers get three times as much.
        positive_weight: How many negatives a positive counts for in the loss.
        shrinkage: Pulls each category's weight to zero by about this many standard deviations of its noise, and each
            number's by half as many.
        scaling_budget_share: The share of the privacy budget that pays for the columns' centres and spreads. By
            default from 0.03 to 0.3, more for few units and many columns.
        synthetic: Whether the payments are synthetic. `lightning-dp run` takes it from the data module.
        private_metrics: `training` or `validation` logs noised figures on that data, for a tenth of the budget.
    """

    private_figure = "auroc"
    schema: Schema
    scaling: Scaling
    prior_weight = 0.0

    def __init__(
        self,
        learning_rate: float = 0.1,
        weight_decay: float = 0.1,
        positive_weight: float = 5.0,
        shrinkage: float = 1.5,
        scaling_budget_share: float | None = None,
        synthetic: bool = False,
        private_metrics: PrivateMetrics = None,
    ) -> None:
        super().__init__()
        for name, value in (("learning_rate", learning_rate), ("positive_weight", positive_weight)):
            require(0 < value < math.inf, f"model.{name}", value, "above 0")
        for name, value in (("weight_decay", weight_decay), ("shrinkage", shrinkage)):
            require(0 <= value < math.inf, f"model.{name}", value, "at least 0")
        share = scaling_budget_share
        require(share is None or 0 < share < 1, "model.scaling_budget_share", share, "above 0 and below 1")
        self.save_hyperparameters()
        self.positive_weight = positive_weight
        self.categories = nn.Embedding(BUCKETS, 1, padding_idx=NO_CATEGORY)
        nn.init.zeros_(self.categories.weight)
        self.metrics = RankingMetrics()

    def forward(self, numbers: Tensor, buckets: Tensor) -> Tensor:
        """`numbers` comes from `scaling.apply`, and `buckets` from `schema.read`."""
        # A long tail would take over the clipped gradient, so it is compressed. Fraud often lies in both tails.
        signed = numbers.asinh()
        distance = (signed.abs() - TYPICAL_DISTANCE) * (numbers != 0)
        features = torch.cat([NUMBER_SIZE * signed, DISTANCE_SIZE * distance], dim=1)
        return (self.numbers(features) + CATEGORY_SIZE * self.categories(buckets).sum(dim=1)).squeeze(1)

    def predict_file(self, path: Path) -> pd.DataFrame:
        """A score for each row of a table with the training table's feature columns."""
        table = read_file(path, [self.schema.features], "The model needs every column that it was trained on.")
        if missing := [key for key in self.schema.features if key not in table.columns]:
            raise RecipeError(f"{table.source} lacks columns that the model was trained on: {', '.join(missing)}.")
        numbers, buckets, _ = self.schema.read(table)
        with torch.no_grad():
            logits = self(self.scaling.apply(numbers).to(self.numbers.weight), torch.as_tensor(buckets).to(self.device))
        return pd.DataFrame({**_identifiers(table), "probability": logits.cpu().double().sigmoid().numpy()})

    def prepare_for(self, data: PaymentData, stage: str) -> None:
        """The data module calls this, since `WeightAveraging` copies the model before the model's own `setup`."""
        self._use_schema(data.schema)
        if stage != "fit":
            return
        self.prior_weight = 0.0 if is_private(self.trainer) else 1 / len(data.records["training"].labels)
        values = data.records["training"].one_row_for_each_unit()
        share = self.hparams["scaling_budget_share"] or default_budget_share(*values.shape)

        def mean(votes: Tensor, bound: float) -> Tensor:
            if is_private(self.trainer):
                return private_mean(self.trainer, votes, bound, share / ROUNDS)
            return votes.sum(dim=0, dtype=torch.int32) / len(votes)

        self.scaling = Scaling.estimate(values, mean)

    def training_step(self, batch: PaymentBatch) -> Tensor:
        numbers, buckets, labels, weights = batch
        # The weighted loss raises the odds by the weight. Adding that here keeps it out of the model's own logit.
        logits = self(numbers, buckets) + math.log(self.positive_weight)
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        loss = (losses * weights * (labels + (1 - labels) / self.positive_weight)).mean()
        return loss + self.prior_weight * self._negative_log_prior() if self.prior_weight else loss

    def _negative_log_prior(self) -> Tensor:
        """With no noise to drown a rare category's gradient, Adam would learn its few rows by heart."""
        categories, numbers = (layer.weight.square().sum() for layer in (self.categories, self.numbers))
        return (CATEGORY_PRIOR * categories + NUMBER_PRIOR * numbers) / 2

    def scores(self, batch: PaymentBatch) -> tuple[Tensor, Tensor]:
        numbers, buckets, labels, _ = batch
        return self(numbers, buckets), labels

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups: list[dict[str, Any]] = [
            {"params": [self.numbers.weight, self.categories.weight], "weight_decay": self.hparams["weight_decay"]},
            {"params": [self.numbers.bias], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.hparams["learning_rate"], betas=(0.7, 0.999))
        # Noise reaches every bucket, used or not. Over the run, Adam's steps on noise alone average 1/√steps.
        self.shrinkage_rate = self.hparams["shrinkage"] / math.sqrt(self.planned_steps)
        return self.with_linear_decay(optimizer)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        rate, decay = (optimizer.param_groups[0][key] for key in ("lr", "weight_decay"))
        with torch.no_grad():
            self.numbers.weight[:, : len(self.schema.features)] *= 1 - rate * decay * (SIGNED_DECAY_FACTOR - 1)
            for weight, shrinkage in (
                (self.categories.weight, self.shrinkage_rate),
                (self.numbers.weight, self.shrinkage_rate / 2),
            ):
                weight.copy_(F.softshrink(weight, shrinkage * rate))

    def get_extra_state(self) -> dict[str, Any]:
        """Python floats, since a column's offset may need more digits than the model's dtype has."""
        return {"schema": asdict(self.schema), "scaling": asdict(self.scaling)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._use_schema(Schema(**state["schema"]))
        self.scaling = Scaling(**state["scaling"])

    def _use_schema(self, schema: Schema) -> None:
        """Size the model for these columns, unless it has its columns already."""
        if not hasattr(self, "schema"):
            self.schema = schema
            self.numbers = nn.Linear(2 * len(schema.features), 1).to(self.categories.weight)
            nn.init.zeros_(self.numbers.weight)
            nn.init.constant_(self.numbers.bias, INITIAL_LOGIT)
        elif schema != self.schema:
            raise RecipeError(f"The checkpoint and the data differ in their columns: {schema} against {self.schema}.")


def _identifiers(table: Table) -> dict[str, Any]:
    ids = {table.names[key]: table.columns[key].to_pandas() for key in table.columns if key in ROW_IDS}
    return {"row": range(1, len(table) + 1), **ids}
