"""One run of a recipe's own config: through `Trainer.fit`, under Opacus, or with no privacy."""

import contextlib
import copy
import pkgutil
import secrets
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning as L
import torch
import yaml

from benchmarks.accuracy import opacus_training
from benchmarks.accuracy.features import FeatureStore
from benchmarks.accuracy.tasks import Task
from lightning_dp.cli.catalogue import find_recipe
from lightning_dp.cli.privacy_options import PrivacyOptions

SIDES = {"ours": "lightning_dp", "opacus": "Opacus", "plain": "Not private"}
_QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass(frozen=True)
class Cell:
    """What to run. The learning rate and the clip norm are multiples of the recipe's."""

    side: str
    epsilon: float | None
    split: str = "test"
    rate: float = 1.0
    clip: float = 1.0


class Runner:
    def __init__(self, task: Task, path: Path, features: FeatureStore) -> None:
        self.task, self.path, self.features = task, path, features
        self.config = yaml.safe_load(find_recipe(task.recipe).read_text(encoding="utf-8"))
        self._data: dict[str, L.LightningDataModule] = {}

    def __call__(self, cell: Cell) -> dict[str, Any]:
        started = time.process_time()
        torch.manual_seed(secrets.randbits(32))  # Opacus draws its noise and batches from the global generator
        model, data = copy.deepcopy(self._untrained), self._data_for(cell.split)
        trainer, clip_norm = self._trainer(cell)
        epsilon = delta = None
        with self.features.serving(model), self.task.shortcut(model, data):
            with contextlib.suppress(_HandOver):
                trainer.fit(model, datamodule=data)
            if cell.side == "opacus":
                epsilon, delta = opacus_training.train(trainer, self.task, cell.epsilon, clip_norm)
        if cell.side == "ours":
            report = trainer.strategy.report()
            epsilon, delta = report.epsilon, report.delta
        if epsilon is not None and not epsilon <= cell.epsilon:
            raise SystemExit(f"{cell} spent ε = {epsilon}, which is over its budget.")

        judge = L.Trainer(**_QUIET)
        (scores,) = (judge.test if cell.split == "test" else judge.validate)(model, datamodule=data, verbose=False)
        scores = {name.partition("_")[2]: value for name, value in scores.items()}
        return {"scores": scores, "epsilon": epsilon, "delta": delta, "cpu_seconds": time.process_time() - started}

    @cached_property
    def _untrained(self) -> L.LightningModule:
        return _build(self.config["model"])

    def _data_for(self, split: str) -> L.LightningDataModule:
        if split not in self._data:
            fraction = 0.0 if split == "test" else self.task.validation_fraction
            self._data = {split: _build(self.config["data"], path=str(self.path), validation_fraction=fraction)}
        return self._data[split]

    def _trainer(self, cell: Cell) -> tuple[L.Trainer, float]:
        settings = copy.deepcopy(self.config["trainer"])
        strategy = settings["strategy"]["init_args"]
        clip_norm = strategy["max_grad_norm"] = cell.clip * strategy["max_grad_norm"]
        PrivacyOptions(epsilon=cell.epsilon, no_privacy=cell.side == "plain").apply(settings)
        settings["callbacks"] = [*map(_build, settings["callbacks"]), _Adjust(cell)]
        if cell.side != "plain":
            settings["strategy"] = _build(settings["strategy"])
        return L.Trainer(**settings | _QUIET, limit_val_batches=0), clip_norm


def _build(entry: dict[str, Any], **overrides: Any) -> Any:
    return pkgutil.resolve_name(entry["class_path"])(**entry.get("init_args", {}) | overrides)


class _HandOver(Exception):
    """Ends a fit before its first step, so that Opacus can train what the recipe has set up."""


class _Adjust(L.Callback):
    def __init__(self, cell: Cell) -> None:
        self.cell = cell

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for group in trainer.optimizers[0].param_groups:
            group["lr"] *= self.cell.rate
        for config in trainer.lr_scheduler_configs:
            config.scheduler.base_lrs = [rate * self.cell.rate for rate in config.scheduler.base_lrs]
        if self.cell.side == "opacus":
            raise _HandOver
