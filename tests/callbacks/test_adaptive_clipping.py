import math

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import AdaptiveClipping, DPStrategy
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Logged, assert_spread, gradients_of, linear_task

# The gradient norms are 0.1, 0.2, ..., 20.
ROWS = torch.linspace(0.1, 20, 200).unsqueeze(1)


class ClipNorms(L.Callback):
    """The clip norm after each step, as a checkpoint would hold it."""

    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, *_):
        self.values.append(float(trainer.strategy.fit.training.step.clip_norms.overall))


def logs_of(strategy, clipping, batch_size=200, ckpt_path=None, **options):
    logger = Logged()
    trainer = quiet_trainer(strategy, [clipping], logger=logger, **options)
    trainer.fit(linear_task(1), DataLoader(TensorDataset(ROWS), batch_size), ckpt_path=ckpt_path)
    trainer.save_checkpoint("run.ckpt")
    return logger


@pytest.mark.parametrize(("quantile", "start"), [(0.5, 0.1), (0.8, 100.0)])
def test_the_clip_norm_converges_to_the_quantile(quantile, start):
    strategy = DPStrategy(0.5, max_grad_norm=start, accountant="rdp")
    logs = logs_of(strategy, AdaptiveClipping(quantile), batch_size=100, max_steps=150, limit_train_batches=2)
    assert torch.tensor(logs.column("privacy/max_grad_norm")[-25:]).mean() == pytest.approx(20 * quantile, rel=0.1)
    assert torch.tensor(logs.column("privacy/clipped_fraction")[-25:]).mean() == pytest.approx(1 - quantile, abs=0.06)


def test_the_count_covers_every_physical_batch():
    strategy = DPStrategy(0.0, max_grad_norm=5.05, max_physical_batch_size=7)
    logs = logs_of(strategy, AdaptiveClipping(quantile=0.9, learning_rate=0.2))
    assert logs.column("privacy/clipped_fraction") == pytest.approx([0.75])
    assert logs.column("privacy/max_grad_norm") == pytest.approx([5.05 * math.exp(-0.2 * (0.25 - 0.9))])


def counts_and_sizes(sigma, share, steps):
    """The centred count of each step, read back from how the clip norm moved, and the noised size of its batch."""
    norms, clipping = ClipNorms(), AdaptiveClipping(quantile=0.5, learning_rate=1e-3, budget_share=share)
    rows, strategy = torch.full((4000, 1), 0.25), DPStrategy(sigma, accountant="rdp")
    sums = gradients_of(linear_task(1), rows, 2, strategy, [clipping, norms], max_steps=steps).flatten() * 2
    return -torch.tensor([1.0, *norms.values], dtype=torch.float64).log().diff() / 1e-3 * 2, sums * 4


def test_the_count_is_centred_and_divided_by_the_expected_batch_size():
    counts, sizes = counts_and_sizes(sigma=0.0, share=0.05, steps=40)
    assert len(sizes.unique()) > 2
    assert torch.allclose(counts, sizes / 2, atol=1e-4)


def test_the_counts_noise_is_sigma_over_twice_the_root_of_its_share():
    # A share of 3/4 makes a stray √(1 − r) a factor of two. tests/core measures the default share closely.
    counts, _ = counts_and_sizes(sigma=50.0, share=0.75, steps=400)
    assert_spread(counts - 1, 50 / (2 * math.sqrt(0.75)))


def test_a_resume_goes_on_from_the_checkpoints_clip_norm():
    def clip_norms(**options):
        return logs_of(DPStrategy(0.0), AdaptiveClipping(), **options).column("privacy/max_grad_norm")

    assert clip_norms(max_epochs=4) == clip_norms(max_epochs=2) + clip_norms(max_epochs=4, ckpt_path="run.ckpt")


def test_it_does_not_change_epsilon():
    adaptive, fixed = (logs_of(DPStrategy(2.0), callback) for callback in (AdaptiveClipping(), L.Callback()))
    assert adaptive.column("privacy/epsilon") == fixed.column("privacy/epsilon")
