"""`save_hyperparameters()` saves settings, and no data."""

import argparse
import dataclasses
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger, Logger
from torch.utils.data import DataLoader

from lightning_dp.guards.logs.hyperparameters import holds_data
from tests.helpers import Task, classify, mlp, quiet_trainer, table

NAMES = [f"patient-{row}" for row in range(64)]
SETTINGS = {"rate": 0.1, "widths": [8, 8], "options": {"name": "small", "sizes": (1, 2)}}


@dataclasses.dataclass
class Config:
    rows: object


HOLDERS = {
    "table": lambda: pd.DataFrame({"name": NAMES}),
    "short column": lambda: pd.Series(NAMES[-2:]),
    "array": lambda: np.array(NAMES),
    "list": lambda: NAMES,
    "records": lambda: [{"name": name} for name in NAMES],
    "dict of rows": lambda: dict.fromkeys(NAMES, 1),
    "lists by class": lambda: {"ill": NAMES[:30], "well": NAMES[30:]},
    "notes by id": lambda: {f"P{row}": name for row, name in enumerate(NAMES)},
    "corpus": lambda: "\n".join(NAMES),
    "dataset": lambda: torch.utils.data.Subset(NAMES, [63]),
    "nested": lambda: {"a": [argparse.Namespace(config=Config(np.array(NAMES)))]},
}


class Saving(Task):
    def __init__(self, rows=None, rate=None, widths=None, options=None):
        super().__init__(mlp(), classify)
        self.save_hyperparameters()


class SavingData(L.LightningDataModule):
    def __init__(self, source=None):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(table(), 16)


class SavingOnce(Logger):
    """As TensorBoard's logger, it writes its hyperparameters at the first save."""

    name = version = "once"
    given = saved = None

    def log_hyperparams(self, params):
        self.given = dict(params)

    def log_metrics(self, metrics, step=None):
        pass

    def save(self):
        self.saved = (self.given or {}) if self.saved is None else self.saved


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_no_file_gets_data_and_all_get_the_settings(holder, tmp_path):
    model, data, once = Saving(holder(), **SETTINGS), SavingData(holder()), SavingOnce()
    trainer = quiet_trainer(logger=[CSVLogger(tmp_path), once])
    with pytest.warns(UserWarning, match="`rows`, `source` could hold training data"):
        trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    assert not [file.name for file in tmp_path.rglob("*.*") if b"patient-63" in file.read_bytes()]
    assert torch.load(tmp_path / "last.ckpt")["hyper_parameters"] == once.saved == SETTINGS
    assert yaml.full_load(Path(trainer.log_dir, "hparams.yaml").read_text()) == SETTINGS
    assert "rows" in model.hparams
    assert Saving.load_from_checkpoint(tmp_path / "last.ckpt", rows=[1]).hparams == {"rows": [1], **SETTINGS}
    assert "log_hyperparams" not in vars(once)


def test_a_module_is_saved_unless_it_holds_a_table():
    net = torch.nn.Sequential(*(torch.nn.Conv2d(1, 1, 3) for _ in range(20)), torch.nn.LSTM(2, 2))
    assert not holds_data(net, units=16)
    net[0].rows = pd.DataFrame({"name": NAMES})
    assert holds_data(net, units=16)


@pytest.mark.filterwarnings("ignore:`rows` could hold")
def test_a_later_trainer_knows_the_size_of_the_training_set():
    model = Saving(NAMES)
    model.lr, model.test_step = 0.1, lambda batch: None
    quiet_trainer().fit(model, DataLoader(table(), 16))
    (trainer := quiet_trainer()).test(model, DataLoader(table(4)), verbose=False)
    trainer.save_checkpoint("last.ckpt")
    assert b"patient-63" not in Path("last.ckpt").read_bytes()
