"""The settings of Opacus' MNIST example, as an ordinary LightningModule. Its published accuracy is 94.63%.

python -m benchmarks.opacus_mnist mnist.npz
"""

import argparse

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy

# The published constants that the example uses, not statistics taken here.
MEAN, DEVIATION = 0.1307, 0.3081


class Digits(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        first = [nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)]
        second = [nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)]
        self.network = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.25)


def loader(arrays: np.lib.npyio.NpzFile, split: str) -> DataLoader:
    images = (torch.from_numpy(arrays[f"x_{split}"])[:, None] / 255 - MEAN) / DEVIATION
    return DataLoader(TensorDataset(images, torch.from_numpy(arrays[f"y_{split}"]).long()), batch_size=240)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npz", help="with x_train, y_train, x_test and y_test")
    arrays, model = np.load(parser.parse_args().npz), Digits()
    strategy = DPStrategy(noise_multiplier=1.3, max_grad_norm=1.5)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=15, strategy=strategy, **quiet)
    trainer.fit(model, loader(arrays, "train"))
    (result,) = trainer.test(model, loader(arrays, "test"), verbose=False)
    print(f"accuracy {result['accuracy']:.2%} at ε = {strategy.report().epsilon:.3f}")


if __name__ == "__main__":
    main()
