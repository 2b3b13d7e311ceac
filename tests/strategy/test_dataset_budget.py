from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_dp import DatasetLedger, DPStrategy, PrivacyBudget, PrivacyError, private_mean
from tests.helpers import Task, mlp, quiet_trainer
from tests.strategy.helpers import loader


@pytest.fixture
def ledger():
    return DatasetLedger.create("dataset.json", 7.0)


def fit(epsilon=3.0, epochs=1, sigma=None, checkpoint=None, task=None, callbacks=(), path="dataset.json"):
    trainer = quiet_trainer(DPStrategy(sigma), [PrivacyBudget(epsilon, ledger=path), *callbacks], max_epochs=epochs)
    trainer.fit(task or Task(mlp()), loader(), ckpt_path=checkpoint)
    return trainer


class Centred(Task):
    def setup(self, stage):
        private_mean(self.trainer, torch.ones(64, 2), bound=2.0, budget_share=0.1)


def test_runs_add_up_until_one_is_refused(ledger):
    spent = [fit(task=task).strategy.report().epsilon for task in (Task(mlp()), Centred(mlp()))]
    for task in (Task(mlp()), Centred(mlp())):
        with pytest.raises(PrivacyError, match="has only"):
            fit(task=task)
    assert [entry.epsilon for entry in ledger.entries] == spent
    assert ledger.spent.delta == 2e-5


def test_the_whole_run_is_written_down_before_the_first_gradient_is_seen(ledger):
    seen = []
    fit(epochs=2, callbacks=[LambdaCallback(on_after_backward=lambda *_: seen.append(ledger.spent.epsilon))])
    assert 2.98 < seen[0] == seen[-1]


def test_a_refused_run_costs_nothing(ledger):
    with pytest.raises(PrivacyError, match="BatchNorm"):
        fit(task=Task(nn.Sequential(nn.BatchNorm1d(4), mlp())))
    assert ledger.entries == []


@pytest.mark.parametrize("path", ["dataset.json", None])
def test_a_resume_raises_its_entry_and_a_fork_pays_in_full(ledger, path):
    fit(sigma=2.0).save_checkpoint("first.ckpt")
    resumed = fit(sigma=2.0, epochs=2, checkpoint="first.ckpt", path=path).strategy.report().epsilon
    assert [entry.epsilon for entry in ledger.entries] == [resumed]
    for journal in Path().glob("*.journal"):  # as on another machine, where the later steps are unknown
        journal.unlink()
    fit(sigma=2.0, epochs=2, checkpoint="first.ckpt", path=path)
    assert [entry.epsilon for entry in ledger.entries] == [resumed, resumed]


def test_a_missing_file_is_refused_at_once():
    with pytest.raises(PrivacyError, match="no ledger at"):
        PrivacyBudget(3.0, ledger="mistyped.json")


def test_a_step_after_a_checkpoint_is_on_record_before_any_crash(ledger):
    seen = []

    def look(trainer, *_):
        seen.append(ledger.entries[0].progress)
        if trainer.global_step == 2:
            trainer.save_checkpoint("run.ckpt")

    fit(callbacks=[LambdaCallback(on_train_batch_end=look)])
    assert seen[:3] == [1, 1, 3]


def test_a_trial_run_is_not_charged_in_earnest(ledger):
    with pytest.raises(PrivacyError, match="fast_dev_run"):
        quiet_trainer(DPStrategy(), [PrivacyBudget(3.0, ledger=ledger)], fast_dev_run=True).fit(Task(mlp()), loader())


def test_of_two_copies_that_resume_together_one_is_a_fork(ledger):
    for _ in range(2):
        ledger.charge(3.0, 1e-5, kind="training", description="", key="run", progress=4, next_steps=1)
    assert ledger.spent.epsilon == 6
