"""What an earlier release stored opens whole. Never regenerate these files; add a folder for each new version."""

import json
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_dp import AdaptiveClipping, DPStrategy, NoiseDecay, PrivacyBudget, PrivacyReport, private_mean
from lightning_dp.accounting import Ledger
from tests.helpers import Task, mlp, quiet_trainer, table

STORED = Path(__file__).parent


class Centred(Task):
    def setup(self, stage):
        self.centre = private_mean(self.trainer, torch.ones(64, 2), bound=2.0, budget_share=0.1)


class Starting(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        vars(self).setdefault("steps", trainer.strategy.report().steps)


def fit(*callbacks, checkpoint=None):
    saver = ModelCheckpoint("checkpoints", every_n_train_steps=5, save_last=True)
    privacy = [PrivacyBudget(3.0), AdaptiveClipping(), NoiseDecay(0.9)]
    trainer = quiet_trainer(DPStrategy(), [*privacy, saver, *callbacks], max_epochs=2, enable_checkpointing=True)
    trainer.fit(Centred(mlp()), DataLoader(table(64), batch_size=16), ckpt_path=checkpoint)
    return trainer


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("folder", sorted(STORED.glob("version_*")), ids=lambda folder: folder.name)
def test_a_run_that_was_saved_at_step_five_and_stopped_at_seven_resumes(folder):
    fit()
    record = json.loads((folder / "record.json").read_text())
    shutil.copytree(folder, "old")
    torch.save(torch.load("checkpoints/last.ckpt") | {"lightning_dp": record}, "old/last.ckpt")

    saved = PrivacyReport.from_checkpoint("old/last.ckpt")
    assert (saved.steps, saved.sample_rate, saved.private_means) == (5, 0.25, 1)
    assert saved.epsilon == pytest.approx(2.4, abs=0.01)

    start = Starting()
    trainer = fit(start, checkpoint="old/last.ckpt")
    assert (start.steps, trainer.strategy.report().steps) == (7, 8)
    assert trainer.lightning_module.centre.tolist() == pytest.approx(*record["means"].values())


@pytest.mark.parametrize("stored", json.loads((STORED / "version_2/ledgers.json").read_text()), ids=["phases", "bands"])
def test_a_ledger_keeps_its_epsilon(stored):
    assert Ledger.from_dict(stored["ledger"]).epsilon() == pytest.approx(stored["epsilon"], rel=1e-3)
