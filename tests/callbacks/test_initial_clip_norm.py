from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import (
    AdaptiveClipping,
    DPStrategy,
    InitialClipNorm,
    LayerNoise,
    PerSampleGradients,
    PrivacyBudget,
    PrivacyError,
    PrivacyUnits,
)
from lightning_dp.accounting import Receipt
from lightning_dp.core import QuantileSearch
from tests.accounting.helpers import composed
from tests.callbacks.test_layer_noise import two_layers
from tests.helpers import quiet_trainer
from tests.strategy.helpers import linear_task


def fit(task, data, callbacks, checkpoint=None, epochs=1):
    trainer = quiet_trainer(DPStrategy(), [PrivacyBudget(3.0, 1e-5), *callbacks], max_epochs=epochs)
    trainer.fit(task, DataLoader(data, len(data) // 2), ckpt_path=checkpoint)
    return trainer


def clip_norm(trainer):
    return float(trainer.callback_metrics["privacy/max_grad_norm"])


@pytest.mark.parametrize(("quantile", "scale"), [(0.5, 1e-3), (0.5, 300.0), (0.9, 1.0)])
def test_the_estimate_is_near_the_quantile(quantile, scale):
    rows = TensorDataset(torch.linspace(0, scale, 20_000)[:, None])
    assert clip_norm(fit(linear_task(1), rows, [InitialClipNorm(quantile)])) == pytest.approx(
        quantile * scale, rel=0.25
    )


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
def test_it_measures_units_and_groups(mode):
    rows = torch.tensor([[3.0, 0.2], [5.0, 0.2]]).repeat(150, 1)
    units = PrivacyUnits(TensorDataset(rows), torch.arange(300) // 2)
    trainer = fit(two_layers(1, 1), units, [InitialClipNorm(budget_share=0.3), LayerNoise(), PerSampleGradients(mode)])
    assert trainer.strategy.record.clip_norms == pytest.approx({"net.a": 4.0, "net.b": 0.2}, rel=0.05)


def test_it_is_charged_once_and_kept_on_resume():
    rows = TensorDataset(torch.rand(2000, 1))
    first = fit(linear_task(1), rows, [InitialClipNorm(budget_share=0.2)])
    ledger = first.strategy.record.ledger
    exact = composed([(ledger.means[0].sigma, 1.0)] + [(ledger.plan.schedule.first_sigma, 0.5)] * 2)
    assert 2.98 < exact <= 3
    assert "estimate of the clip norm" in str(first.strategy.report())
    first.save_checkpoint("run.ckpt")
    second = fit(linear_task(1), rows, [InitialClipNorm(budget_share=0.2)], "run.ckpt", epochs=2)
    assert second.strategy.record.clip_norms == first.strategy.record.clip_norms
    assert second.strategy.report().clip_norm_estimates == 1


@pytest.mark.parametrize("groups", [1, 3])
def test_all_its_counts_together_are_one_release_at_sigma(groups):
    moves = []
    spy = SimpleNamespace(add_normal=lambda values, std: moves.append(values / std))
    QuantileSearch(0.9, 0.1).release(torch.ones(groups, 1), 100, Receipt(2.0), spy, SimpleNamespace(world_size=1))
    assert float(torch.cat(moves).norm()) == pytest.approx(1 / 2.0)


def test_too_few_units_are_refused():
    with pytest.raises(PrivacyError, match=r"would swamp.*Raise its `budget_share`"):
        fit(linear_task(1), TensorDataset(torch.rand(200, 1)), [InitialClipNorm(0.9)])


def test_a_refused_estimate_is_made_on_the_next_try():
    rows, initial = DataLoader(TensorDataset(torch.full((200, 1), 1.5)), 200), InitialClipNorm(0.9)
    trainer = quiet_trainer(DPStrategy(max_grad_norm=100.0), [PrivacyBudget(3.0), AdaptiveClipping(), initial])
    with pytest.raises(PrivacyError, match="would swamp"):
        trainer.fit(linear_task(1), rows)
    initial.quantile, initial.budget_share = 0.5, 0.5
    trainer.fit(linear_task(1), rows)
    assert 1 < clip_norm(trainer) < 2
