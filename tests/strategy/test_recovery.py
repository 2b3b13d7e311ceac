"""However a run ends, and whatever the disk does, a release is written down first or not made."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_dp import DatasetLedger, DPStrategy, PrivacyBudget, PrivacyError, PrivacyReport, private_mean
from lightning_dp.accounting import dataset_ledger, journal, journal_format
from lightning_dp.preprocessing import means
from tests.distributed.processes import start
from tests.helpers import Gradients, quiet_trainer
from tests.strategy.helpers import Validated, loader

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


class Centred(Validated):
    def __init__(self, drawn, then=lambda: None):
        super().__init__()
        self.drawn, self.then = drawn, then

    def setup(self, stage):
        self.drawn.add(float(private_mean(self.trainer, torch.ones(64, 1), 2.0, 0.1)))
        self.then()


def fail():
    raise RuntimeError("failed")


def after_step(step, action):
    return LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.global_step == step and action())


def fit(*callbacks, model=None, folder="run", ledger=None, **options):
    callbacks = [PrivacyBudget(3.0, ledger=ledger), ModelCheckpoint(folder, save_last=True), *callbacks]
    trainer = quiet_trainer(DPStrategy(), callbacks, max_epochs=3, enable_checkpointing=True, **options)
    last = Path(folder, "last.ckpt")
    trainer.fit(model or Validated(), loader(), ckpt_path=last if last.exists() else None)
    return trainer.strategy.report()


def journal_entry():
    (path,) = Path("run").glob("*.journal")
    return journal.read_journal(path)


def test_starts_that_fail_before_any_checkpoint_all_count():
    drawn, seen = set(), Gradients()
    for then, callbacks in ((fail, []), (lambda: None, [after_step(2, fail)])):
        with pytest.raises(RuntimeError, match="failed"):
            fit(seen, *callbacks, model=Centred(drawn, then))
    report = fit(seen, model=Centred(drawn))
    assert (report.private_means, report.steps) == (len(drawn), len(seen.steps))
    assert len(drawn) == 3
    assert report.epsilon <= 3
    assert journal_entry().stage == "ended"


def test_a_resume_gets_back_the_mean_that_a_failed_one_drew():
    drawn = set()
    for model in (Validated(), Centred(drawn, fail), Centred(drawn, fail)):
        with pytest.raises(RuntimeError, match="failed"):
            fit(after_step(5, fail), model=model)
    assert fit(model=Centred(drawn)).private_means == len(drawn) == 1


@pytest.mark.parametrize("has_mean", [False, True])
def test_nothing_is_released_or_charged_where_the_journal_cannot_be_written(has_mean):
    drawn, seen, ledger = set(), Gradients(), DatasetLedger.create("data.ledger", 8.0)
    Path("file").touch()
    with pytest.raises(PrivacyError, match="journal cannot be written"):
        fit(seen, model=Centred(drawn) if has_mean else None, folder="file/run", ledger=ledger)
    assert (drawn, seen.steps, ledger.entries) == (set(), [], [])


def test_a_disk_that_fills_up_stops_the_next_release(monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    seen = Gradients()
    monkeypatch.setattr(journal, "_SYNC_SECONDS", 0)
    with pytest.raises(PrivacyError, match="No space left"):
        fit(seen, after_step(2, lambda: monkeypatch.setattr(os, "fsync", no_room)))
    assert len(seen.steps) == 2


def test_a_deleted_journal_is_written_again():
    with pytest.raises(RuntimeError, match="failed"):
        fit(after_step(1, lambda: shutil.rmtree("run")), after_step(3, fail))
    assert journal_entry().ledger.steps == 3


def exit_with_the_number_of_idle_journals():
    os._exit(len(journal.idle_journals(Path("run"))))


def test_the_lock_holds_when_a_callback_copies_the_folder():
    def idle():
        process = start(exit_with_the_number_of_idle_journals)
        process.join()
        return process.exitcode

    during = []
    fit(after_step(5, lambda: shutil.copytree("run", "backup")), after_step(6, lambda: during.append(idle())))
    assert (during, idle()) == ([0], 1)


def test_the_journal_says_saved_only_once_a_checkpoint_is_there():
    may_write, has_written, stages = threading.Event(), threading.Event(), []

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            may_write.wait(30)
            super().save_checkpoint(checkpoint, path)
            if path.endswith("last.ckpt"):
                has_written.set()

    def look():
        stages.append(journal_entry().stage)
        may_write.set()
        has_written.wait(30)

    fit(after_step(5, look), after_step(6, look), plugins=[AsyncCheckpointIO(Slow())])
    assert stages == ["fresh", "saved"]


def test_a_checkpoint_path_means_what_it_does_to_lightning(tmp_path):
    trainer = quiet_trainer()
    trainer.fit(Validated(), loader())
    for path in (f"memory://{tmp_path.name}/run.ckpt", f"file://{tmp_path}/run.ckpt"):
        trainer.save_checkpoint(path)
        assert PrivacyReport.from_checkpoint(path) == trainer.strategy.report()


def test_of_two_runs_that_start_together_the_loser_pays_nothing():
    ledger, lost = DatasetLedger.create("data.ledger", 4.0), set()

    def start_another():
        with pytest.raises(PrivacyError, match="has begun"):
            fit(model=Centred(lost), folder="other", ledger=ledger)

    report = fit(model=Centred(set(), start_another), ledger=ledger)
    assert (lost, [entry.epsilon for entry in ledger.entries]) == (set(), [report.epsilon])


def die_after_the_mean():
    fit(model=Centred(set(), lambda: os._exit(9)), folder="killed", ledger="data.ledger")


def test_a_run_that_fails_or_is_killed_after_its_mean_pays_for_the_mean_alone():
    ledger = DatasetLedger.create("data.ledger", 5.0)
    start(die_after_the_mean).join()
    with pytest.raises(RuntimeError, match="failed"):
        fit(model=Centred(set(), fail), ledger=ledger)
    assert [entry.epsilon < 1 for entry in ledger.entries] == [True, True]
    ledger.require(3.0, 1e-5)


@pytest.mark.parametrize("boot", [1, None], ids=["restarts are known", "they are not"])
def test_a_power_cut_loses_no_step_that_was_seen(boot, monkeypatch):
    flushed, on_disk, flushed_folders, fsync = {}, [], [], os.fsync

    def flush(descriptor):
        fsync(descriptor)
        for path in Path("run").glob("*.journal"):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                flushed["journal"] = path.read_bytes()
            flushed_folders.append(os.path.samestat(os.fstat(descriptor), path.parent.stat()))

    def look(*_):
        assert any(flushed_folders) or os.name == "nt"
        on_disk.append(flushed["journal"])

    monkeypatch.setattr(os, "fsync", flush)
    monkeypatch.setattr(journal, "_SYNC_SECONDS", 3600)
    monkeypatch.setattr(journal_format, "boot", lambda: boot)
    report = fit(LambdaCallback(on_after_backward=look))
    monkeypatch.setattr(journal_format, "boot", lambda: 2)
    for step, content in enumerate(on_disk, start=1):
        Path("after the cut").write_bytes(content)
        assert step <= journal.read_journal(Path("after the cut")).ledger.steps <= report.steps
    assert (len(set(on_disk)) < report.steps) == bool(boot)


def test_a_run_that_closed_its_journal_counts_no_step_ahead_after_a_restart(monkeypatch):
    with pytest.raises(RuntimeError, match="failed"):
        fit(after_step(2, fail))
    monkeypatch.setattr(journal_format, "boot", lambda: 2)
    assert journal_entry().ledger.steps == 2


def die_once_the_ledger_has_step(step):
    write = dataset_ledger._write

    def write_and_die(path, statement):
        write(path, statement)
        if statement.entries[0].progress == step:
            os._exit(9)

    dataset_ledger._write = write_and_die
    fit(ledger="data.ledger")


@pytest.mark.parametrize("step", [1, 5], ids=["the first step", "the first after a checkpoint"])
def test_a_kill_just_after_the_ledger_hears_of_a_step_makes_no_fork(step):
    ledger = DatasetLedger.create("data.ledger", 3.0)
    process = start(die_once_the_ledger_has_step, step)
    process.join()
    assert process.exitcode == 9
    assert fit(ledger=ledger).epsilon <= ledger.spent.epsilon
    assert len(ledger.entries) == 1


def test_a_refused_fork_is_still_a_fork_when_it_tries_again():
    def another_copy_goes_first(*_):
        ledger.note_progress(ledger.entries[0].key, 5)

    ledger = DatasetLedger.create("data.ledger", 3.0)
    with pytest.raises(RuntimeError, match="failed"):
        fit(LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.current_epoch and fail()), ledger=ledger)
    for callbacks in ([LambdaCallback(on_train_batch_start=another_copy_goes_first)], []):
        with pytest.raises(PrivacyError, match="older copy"):
            fit(*callbacks, ledger=ledger)


def die_once_the_mean_is_charged():
    means.release_mean = lambda *_: os._exit(9)
    fit(model=Centred(set()), ledger="data.ledger")


def test_a_start_that_is_killed_at_its_mean_can_start_again_within_the_same_budget():
    ledger = DatasetLedger.create("data.ledger", 3.0)
    start(die_once_the_mean_is_charged).join()
    report = fit(model=Centred(set()), ledger=ledger)
    assert (report.private_means, [entry.epsilon for entry in ledger.entries]) == (2, [report.epsilon])


def test_a_start_that_is_still_going_keeps_its_own_entry():
    ledger = DatasetLedger.create("data.ledger", 6.0)
    fit(model=Centred(set(), lambda: fit(model=Centred(set()), ledger=ledger)), ledger=ledger)
    assert len({entry.key for entry in ledger.entries}) == 2
