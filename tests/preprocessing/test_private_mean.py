import math
from pathlib import Path

import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from torch.utils.data import DataLoader

from lightning_dp import DPStrategy, PrivacyBudget, PrivacyError, PrivacyUnits, private_mean
from tests.helpers import Task, mlp, quiet_trainer, table
from tests.strategy.helpers import Validated, assert_spread, loader


def test_its_noise_is_sigma_over_the_root_of_its_share_times_the_bound():
    mean = private_mean(quiet_trainer(DPStrategy(1.5)), torch.zeros(4, 250_000), bound=3.0, budget_share=0.25)
    assert_spread(mean, 1.5 / 0.5 * 3.0 / 4)


@pytest.mark.parametrize("wrap", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist, list])
def test_long_vectors_are_cut_to_the_bound_and_non_finite_ones_count_as_zero(wrap):
    values = torch.tensor([[0.3, 0.4], [30.0, 40.0], [math.nan, 1.0], [0.0, 0.0]])
    mean = private_mean(quiet_trainer(DPStrategy(0.0)), wrap(values), bound=1.0, budget_share=0.1)
    assert mean.tolist() == pytest.approx([0.9 / 4, 1.2 / 4])


def test_it_is_charged_to_the_same_epsilon_at_the_noise_that_it_got():
    trainer = quiet_trainer(DPStrategy(), [PrivacyBudget(epsilon=2.0, delta=1e-5)])
    noise = private_mean(trainer, torch.zeros(64, 100_000), bound=1.0, budget_share=0.3) * 64
    trainer.fit(Validated(), loader())
    report, sigma = trainer.strategy.report(), trainer.strategy.record.ledger.means[0].sigma
    assert_spread(noise, sigma)
    oracle = PLDAccountant(value_discretization_interval=1e-3).compose(GaussianDpEvent(sigma))
    oracle.compose(PoissonSampledDpEvent(0.25, GaussianDpEvent(report.noise_multiplier)), 4)
    assert report.epsilon == pytest.approx(oracle.get_epsilon(1e-5), abs=0.01)
    assert 1.96 < report.epsilon <= 2


def centring(hook):
    def centre(self, stage=None):
        self.centres = [private_mean(self.trainer, torch.ones(64, 4), 2.0, 0.1) for _ in range(2)]

    return type("Centring", (Validated,), {hook: centre})()


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_a_resume_or_a_second_fit_restores_it_and_spends_nothing_on_it(hook):
    first, trainer = centring(hook), quiet_trainer()
    trainer.fit(first, loader())
    trainer.save_checkpoint("run.ckpt")
    drawn = torch.stack(first.centres)
    assert not torch.equal(*drawn)

    second, resumed = centring(hook), quiet_trainer(max_epochs=2)
    resumed.fit(second, loader(), ckpt_path="run.ckpt")
    (journal,) = Path().glob("*.journal")
    journal.unlink()  # or the second fit would rightly count the resume's steps as well
    trainer.fit_loop.max_epochs = 2
    trainer.fit(first, loader())
    trainer.validate(first, loader(), verbose=False)
    assert torch.equal(torch.stack(first.centres), drawn)
    assert torch.equal(torch.stack(second.centres), drawn)
    assert resumed.strategy.report() == trainer.strategy.report()
    assert (resumed.strategy.report().private_means, resumed.strategy.report().steps) == (2, 8)


def test_a_mean_drawn_again_outside_a_hook_is_charged_again():
    for resume in ({}, {"ckpt_path": "run.ckpt"}):
        trainer = quiet_trainer(max_epochs=1 + len(resume))
        private_mean(trainer, torch.ones(64, 4), 2.0, 0.1)
        trainer.fit(Validated(), loader(), **resume)
        trainer.save_checkpoint("run.ckpt")
    assert trainer.strategy.report().private_means == 2


def test_means_cannot_overspend_the_budget():
    trainer = quiet_trainer(DPStrategy(), [PrivacyBudget(epsilon=1.0)])
    private_mean(trainer, torch.ones(64, 4), 2.0, 0.6)
    with pytest.raises(PrivacyError, match="over the budget"):
        private_mean(trainer, torch.ones(64, 4), 2.0, 0.6)


def test_it_is_refused_once_training_has_begun_or_with_no_ledger():
    with pytest.raises(PrivacyError, match="`setup` or `on_fit_start`"):
        quiet_trainer().fit(centring("on_train_epoch_start"), loader())
    with pytest.raises(PrivacyError, match="DPStrategy"):
        private_mean(quiet_trainer("auto"), torch.ones(4, 2), 1.0, 0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("bound", 0), ("bound", math.inf), ("budget_share", 1), ("values", []), ("values", 3.0), ("values", ["a"])],
)
def test_a_nonsense_argument_is_named(name, value):
    with pytest.raises(PrivacyError, match=f"`{name}` must"):
        private_mean(quiet_trainer(), **{"values": torch.ones(4, 2), "bound": 1.0, "budget_share": 0.1, name: value})


def test_a_resume_of_another_run_gets_that_runs_mean():
    first, trainer = centring("setup"), quiet_trainer()
    trainer.fit(first, loader())
    trainer.save_checkpoint("run.ckpt")
    second, used = centring("setup"), quiet_trainer(max_epochs=2)
    used.fit(second, loader())
    used.fit(second, loader(), ckpt_path="run.ckpt")
    assert torch.equal(torch.stack(second.centres), torch.stack(first.centres))


def test_a_mean_over_rows_is_refused_when_people_are_protected():
    trainer = quiet_trainer(DPStrategy(), [PrivacyBudget(3.0)])
    private_mean(trainer, torch.ones(64, 2), bound=2.0, budget_share=0.1)
    with pytest.raises(PrivacyError, match="64 vectors, but training protects 16 units"):
        trainer.fit(Task(mlp()), DataLoader(PrivacyUnits(table(64), torch.arange(64) // 4), 4))
