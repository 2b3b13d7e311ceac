"""What ordinary multi-process scripts do beside training."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_dp import AdaptiveClipping, DistributedDPStrategy, PrivacyBudget, PrivacyUnits
from tests.distributed.processes import free_port, run_ranks, start
from tests.distributed.test_processes import fail_and_linger, on_processes, rank, train
from tests.helpers import Task, mlp, quiet_trainer, table
from tests.strategy.helpers import Validated, loader

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
SOON = timedelta(seconds=20)


class Evaluated(Task):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(self.net, batch), sync_dist=True)

    test_step = validation_step


def script():
    torch.manual_seed(0)
    callbacks = [PrivacyBudget(3.0), AdaptiveClipping(), ModelCheckpoint(monitor="loss"), EarlyStopping("loss")]
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True, "logger": True}
    trainer = quiet_trainer(DistributedDPStrategy(accountant="rdp"), callbacks, devices=2, **options)
    module, people = Evaluated(mlp(), lr=0.1), PrivacyUnits(list(table()), torch.arange(64) % 24)
    trainer.fit(module, DataLoader(people, 3, shuffle=True, num_workers=1), loader())
    trainer.validate(module, loader(), verbose=False)
    trainer.test(module, loader(), ckpt_path="best", verbose=False)
    torch.save(trainer.strategy.report().to_dict(), f"{trainer.global_rank}.pt")
    trainer.strategy.barrier()


def test_a_script_on_lightnings_own_launcher_fits_validates_and_tests():
    Path("train.py").write_text(f"from {script.__module__} import script\nscript()\n")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "MASTER_PORT": free_port()}
    done = subprocess.run([sys.executable, "train.py"], env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "sync_dist" not in done.stderr
    assert torch.load("0.pt") == torch.load("1.pt")
    assert torch.load("0.pt")["steps"] == 4


class Synced(Task):
    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net, batch)
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        return loss


def often_empty(processes):
    privacy = {"noise_multiplier": 1.0, "log_raw_metrics": True, "timeout": SOON}
    return Synced(mlp()), loader(32, 1), privacy, {}


def test_raw_metrics_can_be_synchronised_when_a_share_is_empty():
    assert on_processes(often_empty, 2)["logs"]["loss_epoch"] > 0


def gathering(processes):
    class Gathering(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(self.net, (batch[0] - self.all_gather(batch[0]).mean(0), batch[1]))

    return Gathering(mlp()), loader(32, 1), {"noise_multiplier": 1.0, "timeout": SOON}, {}


def reducing(processes):
    class Reducing(Task):
        def training_step(self, batch, batch_idx):
            count = torch.ones(())
            torch.distributed.all_reduce(count)
            return self.loss(self.net, batch) / count

    return Reducing(mlp()), loader(32, 1), {"noise_multiplier": 1.0, "timeout": SOON}, {}


@pytest.mark.parametrize("scenario", [gathering, reducing])
def test_a_step_that_talks_to_other_processes_is_refused(scenario):
    assert run_ranks(2, fail_and_linger, scenario) == [0, 0]
    assert all("other processes" in path.read_text() for path in Path().glob("*.error"))


def second_is_killed(processes):
    class Killed(Task):
        def on_train_batch_end(self, *_):
            if rank() and self.global_step == 3:
                os._exit(9)

    options = {"enable_checkpointing": True, "callbacks": [PrivacyBudget(3.0)]}
    return Killed(mlp()), loader(64, 8 // processes), {"accountant": "rdp"}, options


def test_steps_count_when_another_process_is_killed_before_the_first_checkpoint():
    assert run_ranks(2, train, second_is_killed, 2) == [1, 9]
    assert len(train(second_is_killed, 1)["steps"]) <= 8 - 3


def fit_then_validate_another_run():
    other = quiet_trainer()
    other.fit(Validated(), loader(64, 64))
    other.save_checkpoint("other.ckpt")
    trainer, module = quiet_trainer(DistributedDPStrategy(1.0, start_method="fork"), devices=2), Validated()
    trainer.fit(module, loader(64, 8))
    trainer.validate(module, loader(), ckpt_path="other.ckpt", verbose=False)
    torch.save(trainer.strategy.report().steps, "steps.pt")


def test_a_checkpoint_that_only_spawned_processes_load_leaves_the_parents_report_alone():
    start(fit_then_validate_another_run).join(120)
    assert torch.load("steps.pt") == 4
