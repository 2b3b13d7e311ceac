"""The noised loss follows the true one at any scale, and is paid for within the step's σ."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import AdaptiveClipping, DPStrategy, PerSampleGradients, PrivacyReport, PrivacyUnits, PrivateLoop
from lightning_dp.core.step import PrivateStep
from lightning_dp.core.train_loss import TrainLoss
from lightning_dp.engine.losses import EXPONENTS, add_to_tally
from tests.helpers import Gradients, Task, quiet_trainer
from tests.strategy.helpers import Logged


def own_value():
    """An example's loss is its first column, and its gradient is next to nothing."""
    return Task(nn.Linear(1, 2000), lambda net, batch: batch[0].sum() + 1e-12 * (batch[0] * net(batch[0])).sum())


def logged_losses(data, batch_size, steps, callbacks=(), every=10, **strategy):
    logger, private = Logged(), DPStrategy(**{"noise_multiplier": 1.0, "unsafe_seed": 0} | strategy)
    trainer = quiet_trainer(private, callbacks, max_steps=steps, logger=logger, log_every_n_steps=every)
    trainer.fit(own_value(), DataLoader(data, batch_size))
    return logger.column("privacy/train_loss")


@settings(deadline=None, derandomize=True)
@given(st.floats(width=32))
def test_no_loss_moves_the_tally_by_more_than_one(loss):
    add_to_tally(tally := torch.zeros(2 * EXPONENTS), torch.tensor([loss]))
    assert tally.norm() <= 1
    add_to_tally(near := torch.zeros(2 * EXPONENTS), torch.tensor([loss]) * (1 - 1e-6))
    assert (tally - near).norm() < 1e-4


@pytest.mark.parametrize("scale", [1e-4, 1.0, -300.0, 1e9])
def test_it_follows_a_skewed_loss_of_any_size(scale):
    losses = torch.empty(20_000, 1).exponential_() * scale
    values = torch.tensor(logged_losses(TensorDataset(losses), 1000, 40))
    assert len(values) >= 4
    assert (values / losses.mean()).tolist() == pytest.approx([1] * len(values), abs=0.15)


@pytest.mark.parametrize(
    ("callbacks", "options"),
    [([], {}), ([], {"compile": True}), ([PerSampleGradients("one_by_one")], {}), ([], {"max_physical_batch_size": 2})],
)
@pytest.mark.parametrize("people", [None, [0, 0, 0, 1, 2, 2]])
def test_every_route_counts_each_unit_once(people, callbacks, options):
    data = TensorDataset(torch.tensor([[1.0], [2.0], [6.0], [-1.0], [5.0], [6.0]]))
    data, expected = (PrivacyUnits(data, people), 7.5 / 3) if people else (data, 19 / 6)
    values = logged_losses(data, len(data), 3, callbacks, 1, noise_multiplier=0.0, **options)
    assert values == pytest.approx([expected] * 6)


def estimates(losses, std):
    """One for each row of losses, from its tally with noise."""
    estimator, found = TrainLoss(), []
    for row in losses:
        add_to_tally(tally := torch.zeros(2 * EXPONENTS), row)
        estimator.add(tally / len(row) + std * torch.randn_like(tally), std)
        found.append(estimator.mean("recent"))
        estimator.restart("recent")
    return torch.tensor(found)


def test_rare_large_losses_count_although_one_step_hides_them():
    losses = torch.full((200, 1000), 0.01)
    losses[:, :20] = torch.tensor([1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2]).repeat(4)
    assert float(estimates(losses, 0.004)[100:].median()) == pytest.approx(float(losses.mean()), rel=0.2)


def test_a_late_divergence_shows_at_once():
    losses = torch.full((500, 10), 0.3)
    losses[-1] = 5000
    assert float(estimates(losses, 0.02)[-1]) == pytest.approx(5000, rel=0.2)


def test_noise_alone_gives_no_figure():
    assert logged_losses(TensorDataset(torch.zeros(1000, 1)), 10, 200) == []


@pytest.mark.parametrize(
    ("callbacks", "counts"), [([], 0.0), ([AdaptiveClipping(budget_share=0.2, learning_rate=1e-9)], 0.2)]
)
def test_the_measured_noises_add_up_to_the_accounted_sigma(callbacks, counts, monkeypatch):
    tallies, release, seen = [], PrivateStep.release, Gradients()
    monkeypatch.setattr(PrivateStep, "release", lambda step: (release(step), tallies.append(step._total.tally.clone())))
    logged_losses(TensorDataset(torch.zeros(4, 1)), 4, 400, [seen, *callbacks], 400, noise_multiplier=2.0)
    gradient, tally = (float(torch.stack(steps).std()) * 4 / 2.0 for steps in (seen.steps, tallies))
    assert gradient**-2 + tally**-2 + counts == pytest.approx(1, abs=0.005)
    assert tally**-2 == pytest.approx(0.015 * (1 - counts), rel=0.03)
    assert 1.005 < gradient * math.sqrt(1 - counts) < 1.01


def test_it_can_be_turned_off():
    seen = Gradients()
    assert not logged_losses(TensorDataset(torch.ones(400, 1)), 400, 300, [seen], 300, log_train_loss=False)
    assert float(torch.stack(seen.steps).std()) * 400 == pytest.approx(1, abs=0.003)


def test_live_epsilon_is_never_too_low_and_never_falls():
    logger, strategy, exact = Logged(), DPStrategy(1.0, accountant="rdp"), []

    class Exact(Gradients):
        def on_before_optimizer_step(self, *_):
            exact.append(strategy.record.ledger.epsilon())

    trainer = quiet_trainer(strategy, [Exact()], max_epochs=2, logger=logger, log_every_n_steps=1)
    trainer.fit(own_value(), DataLoader(TensorDataset(torch.ones(303, 1)), 3))
    every = [row["privacy/epsilon"] for row in logger.rows]
    live = torch.tensor([row["privacy/epsilon"] for row in logger.rows if "privacy/delta" not in row])
    assert every == sorted(every)
    assert ((live / torch.tensor(exact) - 1.008).abs() < 0.00801).all()


def test_a_checkpoint_between_two_logs_is_named_by_its_own_epsilon():
    saver = ModelCheckpoint(".", "{step}-{privacy/epsilon:.4f}", save_top_k=-1, every_n_train_steps=7)
    trainer = quiet_trainer(
        callbacks=[saver], max_steps=8, logger=Logged(), log_every_n_steps=5, enable_checkpointing=True
    )
    trainer.fit(own_value(), DataLoader(TensorDataset(torch.ones(90, 1)), 3))
    assert f"{PrivacyReport.from_checkpoint(saver.best_model_path).epsilon:.4f}" in saver.best_model_path


def test_a_private_loop_has_the_figures_too():
    task, loader = own_value(), DataLoader(TensorDataset(torch.full((500, 1), 3.0)), 500)
    loop = PrivateLoop(task, torch.optim.SGD(task.parameters()), loader, lambda b: task.loss(task.net, b), 2, epsilon=8)
    figures = [loop.figures() for _ in loop]
    assert figures[-1]["privacy/train_loss"] == pytest.approx(3, abs=0.5)
    assert figures[-1]["privacy/epsilon"] == loop.report().epsilon
