"""Steps that a crash leaves out of the checkpoints still count, and no kill leaves a file unreadable."""

import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_dp import AdaptiveClipping, DPStrategy, NoiseDecay, PrivacyBudget, PrivacyError, PrivacyReport
from lightning_dp.accounting.journal import Journal, read_journal
from tests.distributed.processes import start
from tests.helpers import Task, mlp, quiet_trainer, table

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
LAST = Path("checkpoints/last.ckpt")


class Witnessed(Task):
    """Leaves a mark for every gradient that is released, as a logger would."""

    dies_at = None

    def on_before_optimizer_step(self, optimizer):
        with open("released", "ab", buffering=0) as file:
            file.write(b".")
        if self.global_step + 1 == self.dies_at:
            os._exit(9)


def released():
    return Path("released").stat().st_size if Path("released").exists() else 0


def run(epochs=2, every=3, dies_at=None, folder="checkpoints", checkpoint=LAST):
    torch.manual_seed(0)
    saver = ModelCheckpoint(folder, every_n_train_steps=every, save_last=True, enable_version_counter=False)
    callbacks = [PrivacyBudget(3.0), AdaptiveClipping(), NoiseDecay(final_ratio=0.7), saver]
    trainer = quiet_trainer(DPStrategy(), callbacks, max_epochs=epochs, enable_checkpointing=True)
    module = Witnessed(mlp(), lr=0.1)
    module.dies_at = dies_at
    trainer.fit(module, DataLoader(table(400), batch_size=8), ckpt_path=checkpoint if checkpoint.exists() else None)
    return trainer.strategy.report()


def journal():
    (path,) = Path("checkpoints").glob("*.journal")
    return path


def test_twenty_kills_at_random_moments():
    moments = random.Random(0)
    for _ in range(20):
        before, process = released(), start(run, 20)
        while released() < before + moments.randint(1, 8) and process.is_alive():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -9
        assert read_journal(journal()).ledger.steps >= released()
        assert all(PrivacyReport.from_checkpoint(path).epsilon <= 3 for path in Path("checkpoints").glob("*.ckpt"))
    report = run(20, every=100)
    assert released() <= report.steps <= released() + 20
    assert 1000 <= report.steps <= 1010  # calibration leaves up to 0.5% of ε unspent
    assert 2.94 < report.epsilon <= 3


def run_until_last_is_due():
    ModelCheckpoint._save_last_checkpoint = lambda *_: os._exit(9)
    run()


def test_a_kill_between_the_first_checkpoint_and_last_ckpt_loses_no_step():
    start(run_until_last_is_due).join()
    assert run().steps == released()


@pytest.mark.parametrize("dies_at", [2, 8], ids=["before the first checkpoint", "after it"])
def test_lost_steps_come_out_of_the_budget(dies_at):
    start(run, 2, 3, dies_at).join()
    assert run().steps == released() == 100


def test_each_resume_counts_the_earlier_ones_wherever_it_saves():
    start(run, 2, 3, 8).join()
    start(run, 2, 50, 20, "elsewhere").join()
    assert run(folder="third").steps == released() == 100


def test_the_journal_moves_with_the_checkpoints():
    start(run, 2, 3, 8).join()
    shutil.move("checkpoints", "moved")
    assert run(folder="new", checkpoint=Path("moved/last.ckpt")).steps == released() == 100


def test_a_new_run_beside_a_finished_one_starts_at_zero():
    run()
    assert run(checkpoint=Path("none")).steps == 100
    assert released() == 200


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-20],
        lambda content: content.replace(b"0008 ", b"0006 ", 1),
        lambda content: content.replace(b'"units": 400', b'"units": 900'),
    ],
)
def test_a_damaged_journal_is_an_error_and_not_a_reset(damage):
    start(run, 2, 3, 8).join()
    journal().write_bytes(damage(journal().read_bytes()))
    with pytest.raises(PrivacyError, match=r"journal .* is damaged"):
        run()
    assert released() == 8


def test_a_run_cannot_be_resumed_while_it_is_still_going():
    process = start(run, 2000)
    try:
        while released() < 10 and process.is_alive():
            time.sleep(0.01)
        with pytest.raises(PrivacyError, match="Another process"):
            run(2000)
    finally:
        process.kill()


def test_steps_taken_while_a_resume_was_starting_are_not_written_over():
    start(run, 2, 3, 5).join()
    stale = read_journal(journal()).ledger
    start(run, 2, 3, 8).join()
    with pytest.raises(PrivacyError, match="Another process"):
        Journal(stale, "saved").keep_in(Path("checkpoints"))
    assert read_journal(journal()).ledger.steps == released()


def run_with_defaults(ending=None, **options):
    class Ending(Witnessed):
        def on_train_batch_end(self, *_):
            if ending and self.global_step == 6:
                os.kill(os.getpid(), ending)

    trainer = quiet_trainer(DPStrategy(accountant="rdp"), [PrivacyBudget(3.0)], enable_checkpointing=True, **options)
    trainer.fit(Ending(mlp()), DataLoader(table(), batch_size=8))
    return trainer.strategy.report()


def test_steps_count_after_pre_emption_before_the_first_checkpoint():
    start(run_with_defaults, signal.SIGTERM).join()
    assert run_with_defaults().steps == released() == 8


@pytest.mark.parametrize(("logger", "batches"), [(True, 8), (True, 4), (False, 4)])
def test_a_new_run_beside_a_killed_one_says_that_their_epsilons_add(logger, batches):
    again = partial(run_with_defaults, logger=logger, max_epochs=2, limit_train_batches=batches)
    start(again, signal.SIGKILL).join()
    with pytest.warns(UserWarning, match="killed after 6 steps.*not in this run's ε"):
        again()
