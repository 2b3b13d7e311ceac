"""Test accuracy at ε = 3 for each way of spreading the noise over time and layers, each at its best learning rate.

A small CNN learns from MNIST's first 10,000 training images. The next 10,000 choose the learning rate.
"""

import argparse
import logging
import statistics
from collections.abc import Callable
from functools import cache
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from benchmarks.opacus_mnist import Digits, loader
from lightning_dp import (
    AdaptiveClipping,
    AutomaticClipping,
    DPStrategy,
    InitialClipNorm,
    LayerNoise,
    NoiseDecay,
    PrivacyBudget,
)

ROWS, BATCH_SIZE, EPOCHS, EPSILON = 10_000, 500, 10, 3.0

#: Each gives any of `callbacks`, `phases` and `bands`.
SHAPES: dict[str, Callable[[], dict[str, Any]]] = {
    "Constant, uniform": dict,
    "Decay to 0.7": lambda: {"callbacks": [NoiseDecay(final_ratio=0.7)]},
    "3 warm-up epochs, then decay to 0.5": lambda: {"callbacks": [NoiseDecay(final_ratio=0.5, warmup_epochs=3)]},
    "Phases: ε = 2 for 7 epochs, then 1 for 3": lambda: {"phases": [(2.0, 7), (1.0, 3)]},
    "Phases: ε = 2 for 3 epochs, then 1 for 7": lambda: {"phases": [(2.0, 3), (1.0, 7)]},
    "Layers: uniform": lambda: {"callbacks": [LayerNoise()]},
    "Layers: shares by size": lambda: {"callbacks": [LayerNoise(shares="size")]},
    "Layers: clip norms by size": lambda: {"callbacks": [LayerNoise(clip_norms="size")]},
    "Layers: adaptive, to the median": lambda: {"callbacks": [LayerNoise(), AdaptiveClipping(0.5)]},
    "First clip norm at the median": lambda: {"callbacks": [InitialClipNorm()]},
    "Automatic clipping": lambda: {"callbacks": [AutomaticClipping()]},
    "Correlated noise": lambda: {"bands": "auto"},
}


class Network(Digits):
    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.network = nn.Sequential(*(nn.Tanh() if isinstance(layer, nn.ReLU) else layer for layer in self.network))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), self.learning_rate, momentum=0.9)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def accuracies(shape: dict[str, Any], learning_rate: float, splits: list[TensorDataset]) -> list[float]:
    """On the validation and the test split, after one run."""
    model = Network(learning_rate)
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        strategy=DPStrategy(bands=shape.get("bands", 1)),
        callbacks=[PrivacyBudget(EPSILON, phases=shape.get("phases")), *shape.get("callbacks", [])],
        barebones=True,
    )
    trainer.fit(model, DataLoader(splits[0], BATCH_SIZE))
    with torch.no_grad():
        return [float((model.network(x).argmax(1) == y).double().mean()) for x, y in (s.tensors for s in splits[1:])]


def tuned(shape: Callable[[], dict[str, Any]], splits: list[TensorDataset], runs: int) -> tuple[float, list[float]]:
    """Doubles or halves the learning rate until neither neighbour is better on the validation split."""
    trial = cache(lambda rate: accuracies(shape(), rate, splits))
    rate, previous = 0.2, None
    while rate != previous:
        previous, rate = rate, max((rate, rate / 2, rate * 2), key=lambda rate: trial(rate)[0])
    return rate, [trial(rate)[1], *(accuracies(shape(), rate, splits)[1] for _ in range(runs - 1))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.noise_shapes", description=__doc__)
    parser.add_argument("npz", help="with x_train, y_train, x_test and y_test")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    train, test = (loader(np.load(options.npz), split).dataset for split in ("train", "test"))
    splits = [TensorDataset(*train[:ROWS]), TensorDataset(*train[ROWS : 2 * ROWS]), test]
    print(report.table(["Noise", "Learning rate", "Test accuracy, % ± standard deviation"], []))
    for name, shape in SHAPES.items():
        rate, values = tuned(shape, splits, options.runs)
        print(
            f"| {name} | {rate:g} | {100 * statistics.mean(values):.2f} ± {100 * statistics.stdev(values):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
