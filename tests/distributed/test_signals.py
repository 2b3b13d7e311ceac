"""A scheduler's signal that lands inside a step waits for its end."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_dp import DistributedDPStrategy, DPStrategy, PrivacyReport
from tests.distributed.processes import free_port, start
from tests.helpers import Task, mlp, quiet_trainer
from tests.strategy.helpers import loader


def run(number, step, tasks, signalled):
    rank = int(os.environ["SLURM_PROCID"])

    class Signalled(Task):
        def training_step(self, batch, batch_idx):
            if self.global_step == step and rank in signalled:
                os.kill(os.getpid(), number)
            return super().training_step(batch, batch_idx)

    signal_connector.call = lambda command: Path("requeued").touch() or 0
    torch.manual_seed(0)
    strategy = DPStrategy(1.0) if tasks == 1 else DistributedDPStrategy(1.0)
    trainer = quiet_trainer(strategy, devices=tasks, max_steps=4, plugins=[SLURMEnvironment()])
    try:
        trainer.fit(Signalled(mlp()), loader(128, 16))
    except SIGTERMException:
        Path(f"stopped-{rank}").write_text(str(trainer.global_step))


def as_slurm_tasks(number, step, tasks, signalled):
    shared = {"SLURM_NTASKS": tasks, "SLURM_NTASKS_PER_NODE": tasks, "SLURM_JOB_ID": 1, "SLURM_JOB_NAME": "test"}
    shared |= {"SLURM_NODEID": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = []
    for rank in range(tasks):
        environment = {k: str(v) for k, v in (shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}).items()}
        processes.append(start(run, number, step, tasks, signalled, environment=environment))
    for process in processes:
        process.join(90)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * tasks


@pytest.mark.parametrize(
    ("step", "tasks", "signalled"), [(0, 1, [0]), (1, 2, [1])], ids=["the start-up check", "one task of two"]
)
def test_a_requeue_saves_a_whole_step(step, tasks, signalled):
    as_slurm_tasks(signal.SIGUSR1, step, tasks, signalled)
    (path,) = Path().glob("hpc_ckpt_*.ckpt")
    assert PrivacyReport.from_checkpoint(path).steps == torch.load(path)["global_step"] == step + 1
    assert Path("requeued").exists()


def test_sigterm_stops_every_task_after_the_same_step():
    as_slurm_tasks(signal.SIGTERM, 1, 2, [0, 1])
    assert [path.read_text() for path in Path().glob("stopped-*")] == ["2", "2"]
