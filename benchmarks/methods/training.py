"""One run: SGD with momentum, at a rate that holds for half of the steps and then falls to zero."""

import math
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc

from benchmarks.methods.tasks import Splits, Task
from lightning_dp import DPStrategy, Preconditioning, PrivacyBudget

DELTA, MOMENTUM = 1e-5, 0.9
#: This library's sides: the strategy's arguments, and more callbacks.
METHODS: dict[str, Callable[[], tuple[dict[str, Any], list[L.Callback]]]] = {
    "dp-sgd": lambda: ({}, []),
    "preconditioned": lambda: ({}, [Preconditioning()]),
    "correlated": lambda: ({"bands": "auto"}, []),
    "both": lambda: ({"bands": "auto"}, [Preconditioning()]),
}


class _Classifier(L.LightningModule):
    def __init__(self, network: nn.Module, task: Task, steps: int) -> None:
        super().__init__()
        self.network, self.task, self.steps = network, task, steps

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        trainable, rate = [p for p in self.parameters() if p.requires_grad], self.task.rate / self.task.clip_norm
        weight_decay = self.task.decay * (1 - MOMENTUM) / (rate * self.steps)
        optimizer = torch.optim.SGD(trainable, rate, MOMENTUM, weight_decay=weight_decay)
        decay = LambdaLR(optimizer, lambda step: min(1.0, 2 * (1 - step / self.steps)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def score(task: Task, splits: Splits, side: str, epsilon: float) -> float:
    """Trains on the first split, and scores the second."""
    x, y, held_x, held_y = splits
    steps, loader = task.epochs * math.ceil(len(x) / task.batch_size), DataLoader(TensorDataset(x, y), task.batch_size)
    model = _Classifier(task.network(x, int(y.max()) + 1), task, steps).train()
    if side == "opacus":
        _train_with_opacus(model, loader, task, epsilon)
    else:
        options, callbacks = METHODS[side]()
        strategy, callbacks = (
            DPStrategy(None, task.clip_norm, 512, **options),
            [PrivacyBudget(epsilon, DELTA), *callbacks],
        )
        L.Trainer(max_steps=steps, strategy=strategy, callbacks=callbacks, barebones=True).fit(model, loader)
    with torch.no_grad():
        logits = torch.cat([model.network.eval()(part) for part in held_x.split(500)])
    if task.uses_auroc:
        return float(binary_auroc(logits.softmax(1)[:, 1], held_y))
    return float((logits.argmax(1) == held_y).double().mean())


def _train_with_opacus(model: _Classifier, loader: DataLoader, task: Task, epsilon: float) -> None:
    """Rows are drawn by number and then gathered at once, which saves it the time of collating them."""
    parts, (x, y) = model.configure_optimizers(), loader.dataset.tensors
    network, optimizer, numbers = PrivacyEngine().make_private_with_epsilon(
        module=model.network,
        optimizer=parts["optimizer"],
        data_loader=DataLoader(TensorDataset(torch.arange(len(x))), task.batch_size),
        target_epsilon=epsilon,
        target_delta=DELTA,
        epochs=task.epochs,
        max_grad_norm=task.clip_norm,
    )
    for _ in range(task.epochs):
        for drawn in numbers.batch_sampler:
            for index, rows in enumerate(pieces := torch.tensor(drawn).split(128)):
                optimizer.signal_skip_step(index < len(pieces) - 1)
                F.cross_entropy(network(x[rows]), y[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
            parts["lr_scheduler"]["scheduler"].step()
    _check_example_gradients(network, x[torch.arange(8)], y[:8])


def _check_example_gradients(network: nn.Module, x: Tensor, y: Tensor) -> None:
    """A comparison is fair only if Opacus' per-example gradients add up to autograd's."""
    F.cross_entropy(network(x), y).backward()
    for parameter in (parameter for parameter in network.parameters() if parameter.requires_grad):
        torch.testing.assert_close(parameter.grad_sample.mean(0), parameter.grad, rtol=1e-2, atol=1e-4)
