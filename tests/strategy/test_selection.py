"""Weights that were chosen by looking at results state the ε of all that could have been looked at."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_dp import DPStrategy, PrivacyBudget, PrivacyReport
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Validated, loader

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that")


class BestAtFirst(Validated):
    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.current_epoch))


def fit(*callbacks, epochs, sigma=2.0, checkpoint=None, **options):
    trainer = quiet_trainer(DPStrategy(sigma), callbacks, max_epochs=epochs, enable_checkpointing=True, **options)
    trainer.fit(BestAtFirst(), loader(), loader(8), ckpt_path=checkpoint)
    return trainer


def test_the_best_checkpoint_states_the_whole_run_and_its_resumes():
    def savers():
        return ModelCheckpoint("run", "best", "score", save_last=True), ModelCheckpoint("all", "{step}", save_top_k=-1)

    first = fit(*savers(), epochs=2).strategy.report()
    best = PrivacyReport.from_checkpoint("run/best.ckpt")
    assert (best.epsilon, best.is_chosen) == (first.epsilon, True)
    assert PrivacyReport.from_checkpoint("all/step=4.ckpt").epsilon < first.epsilon
    longer = fit(*savers(), epochs=3, checkpoint="all/step=8.ckpt").strategy.report()
    assert PrivacyReport.from_checkpoint("run/best.ckpt").epsilon == longer.epsilon > first.epsilon


def test_an_early_stop_states_the_plan_which_a_shorter_resume_does_not_lower():
    stopped = fit(PrivacyBudget(3.0), EarlyStopping("score", patience=1), epochs=30, sigma=None)
    report = stopped.strategy.report()
    assert report.steps == 8
    assert report.epsilon == report.planned_epsilon > 2.98
    assert PrivacyReport.from_checkpoint(stopped.checkpoint_callback.best_model_path) == report
    resumed = fit(epochs=3, sigma=None, checkpoint=stopped.checkpoint_callback.best_model_path).strategy.report()
    assert (resumed.steps, resumed.planned_epsilon) == (12, report.planned_epsilon)


def test_a_stop_by_the_clock_states_what_was_spent():
    report = fit(epochs=30, max_time={"microseconds": 1}).strategy.report()
    assert report.epsilon < report.planned_epsilon
