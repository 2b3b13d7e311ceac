import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_dp import PrivacyReport

MODEL = """
import lightning as L
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

class Counter(BoringModel):
    def __init__(self):
        super().__init__()
        self.seen = SumMetric()

    def on_train_start(self):
        assert self.trainer.default_root_dir.endswith("counter-1")

    def validation_step(self, batch, batch_idx):
        self.seen.update(len(batch))
        self.log("val_examples", self.seen)

    def test_step(self, batch, batch_idx):
        self.seen.update(len(batch))
        self.log("test_examples", self.seen)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.ones(40, 32), batch_size=5)

    def val_dataloader(self):
        return DataLoader(torch.ones(5, 32))

    def test_dataloader(self):
        return DataLoader(torch.ones(7, 32))
"""
CONFIG = """
seed_everything: 0
model: counter.Counter
data: counter.Data
trainer:
  accelerator: cpu
  max_epochs: 1
  strategy: {class_path: lightning_dp.DPStrategy, init_args: {noise_multiplier: 1.5}}
"""


def test_two_processes_share_one_folder_and_count_each_held_out_example_once():
    Path("counter.py").write_text(MODEL)
    Path("counter.yaml").write_text(CONFIG)
    command = [sys.executable, "-m", "lightning_dp.cli", "run", "counter.yaml", "--trainer.devices", "2"]
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    (folder,) = Path("runs").iterdir()
    result = json.loads((folder / "result.json").read_text())
    assert (result["val_examples"], result["test_examples"]) == (5, 7)
    assert (result["sample_rate"], result["steps"], result["noise_multiplier"]) == (0.25, 4, 1.5)
    assert PrivacyReport.from_checkpoint(folder / "last.ckpt").epsilon == pytest.approx(result["epsilon"])
    assert (folder / "metrics.csv").read_text().splitlines()[-1].startswith("1,")
    assert done.stdout.count("Wrote") == 1
    assert {file.name for file in Path().iterdir()} <= {"counter.py", "counter.yaml", "runs", "__pycache__"}


def test_processes_that_would_each_train_alone_are_refused(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    outcome = cli("run", "retinopathy")
    assert (outcome.status, "--trainer.devices" in outcome.err) == (1, True)
    assert not Path("runs").exists()
