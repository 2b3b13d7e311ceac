"""`PrivateMetric`: how often its error bars cover, and its CPU time against Lightning's validation pass.

python -m benchmarks.private_metrics [coverage | speed]
"""

import argparse
import logging
import statistics
import time
import warnings
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import classification as tm

from lightning_dp import DPStrategy, PrivateMetric
from lightning_dp.metrics.counts import Outcomes
from lightning_dp.metrics.formulas import formulas_for
from lightning_dp.metrics.predictions import by_class

CLASSES, NOISE_STD, RELEASES = 10, 20.0, 300


def coverage() -> None:
    print(f"Noise of {NOISE_STD:g} in each count, {RELEASES} releases. Units: covered, median error bar")
    metrics = [tm.BinaryAccuracy(), tm.BinaryRecall(), tm.BinaryAUROC(), tm.MulticlassF1Score(CLASSES)]
    for name, formula in formulas_for(dict(zip(map(repr, metrics[:3]), metrics, strict=False)), None).items():
        print(f"{name:<22}", *(_covered(formula, units, 2) for units in (200, 2000, 20_000)))
    (formula,) = formulas_for(metrics[3], None).values()
    print(f"{metrics[3]!r:<22}", *(_covered(formula, units, CLASSES) for units in (200, 2000, 20_000)))


def _covered(formula: Any, units: int, classes: int) -> str:
    labels = torch.randint(classes, (units, 1))
    scores = torch.randn(units, 1, classes) + 1.5 * F.one_hot(labels, classes)
    counts = formula.table.count(Outcomes(torch.ones(units), *by_class(scores, labels, True, classes)))
    counts = counts.view(formula.table.shape)
    noised = (counts + NOISE_STD * torch.randn_like(counts) for _ in range(RELEASES))
    estimates = torch.tensor([formula.estimate(each, NOISE_STD, seed) for seed, each in enumerate(noised)])
    values, errors = estimates.T
    return (
        f"  {units}: {((values - formula.compute(counts)).abs() <= errors).double().mean():.0%} ±{errors.median():.3f}"
    )


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.accuracy = net, tm.MulticlassAccuracy(CLASSES, average="micro")

    def training_step(self, batch: Any) -> torch.Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        logits = self.net(batch[0])
        self.log("loss", F.cross_entropy(logits, batch[1]))
        self.accuracy.update(logits, batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


class Timed(PrivateMetric):
    def on_train_start(self, *args: Any) -> None:
        super().on_train_start(*args)
        self.seconds: dict[str, list[float]] = {"private": [], "plain": []}

    def on_train_batch_end(self, *args: Any) -> None:
        start = time.process_time()
        super().on_train_batch_end(*args)
        self.seconds["private"].append(time.process_time() - start)

    def on_validation_start(self, *_: Any) -> None:
        self.start = time.process_time()

    def on_validation_end(self, *_: Any) -> None:
        self.seconds["plain"].append(time.process_time() - self.start)


def speed() -> None:
    mlp = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, CLASSES))
    layers = [layer for n in (3, 32, 32) for layer in (nn.Conv2d(n, 32, 3, 2), nn.GroupNorm(4, 32), nn.ReLU())]
    cnn = nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, CLASSES))
    encoder = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    transformer = nn.Sequential(encoder, nn.Flatten(), nn.Linear(32 * 64, CLASSES))
    for name, net, shape, rows, batch_size in (
        ("MLP", mlp, (64,), 500, 64),
        ("MLP", mlp, (64,), 50_000, 256),
        ("CNN", cnn, (3, 32, 32), 4000, 128),
        ("Transformer", transformer, (32, 64), 2000, 64),
    ):
        data = TensorDataset(torch.randn(rows, *shape), torch.randint(CLASSES, (rows,)))
        for metrics in (["accuracy"], ["accuracy", "loss"]):
            module = Classifier(net)
            timed = Timed({key: getattr(module, key, key) for key in metrics}, loss_bound=5.0)
            quiet = dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
            )
            trainer = L.Trainer(
                accelerator="cpu",
                strategy=DPStrategy(1.0),
                callbacks=[timed],
                max_epochs=3,
                num_sanity_val_steps=0,
                **quiet,
            )
            trainer.fit(module, DataLoader(Subset(data, range(8)), 8), DataLoader(data, batch_size))
            private, plain = map(statistics.median, timed.seconds.values())
            print(f"{name}, {rows:,} rows, {' and '.join(metrics)}: {private:.3f} s against {plain:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["coverage", "speed"])
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    {"coverage": coverage, "speed": speed}[parser.parse_args().what]()
