"""In a fit, a loss that needs its batch is refused before step 1, and an ordinary loss is not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp import DPStrategy, PrivacyError
from tests.engine.test_losses import LOSSES, masked_by_hand, masked_tokens, token_mean, without_class_zero
from tests.helpers import Task, assert_exact, classify, mlp, quiet_trainer, table


@pytest.mark.parametrize("loss", [*LOSSES.values(), without_class_zero], ids=[*LOSSES, "None for some"])
def test_an_ordinary_loss_is_not_taken_for_coupled(loss):
    assert_exact(Task(mlp(), loss), table(12))


@pytest.mark.parametrize("loss", [token_mean, masked_by_hand])
def test_a_token_mean_is_not_taken_for_coupled(loss):
    assert_exact(Task(mlp(), loss), masked_tokens())


def contrastive(net, batch):
    first, second = net(batch[0]), net(batch[0].flip(1))
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def cox(net, batch):
    risk = net(batch[0])[:, 0][batch[0][:, 0].argsort()]
    return (risk.logcumsumexp(0) - risk).mean()


def mixup(net, batch):
    share, order = float(np.random.beta(0.4, 0.4)), torch.randperm(len(batch[0]))
    logits = net(share * batch[0] + (1 - share) * batch[0][order])
    return share * F.cross_entropy(logits, batch[1]) + (1 - share) * F.cross_entropy(logits, batch[1][order])


def standardised(net, batch):
    return classify(net, [(batch[0] - batch[0].mean(0)) / (batch[0].std(0, correction=0) + 1e-5), batch[1]])


def small_batch_penalty(net, batch):
    return classify(net, batch) + 0.1 * net(batch[0]).mean(0).square().sum()


@pytest.mark.parametrize("loss", [contrastive, cox, mixup, standardised, small_batch_penalty])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_loss_that_couples_examples_is_refused_before_step_one(loss, dropout):
    trainer = quiet_trainer()
    with pytest.raises(PrivacyError, match="couples examples"):
        trainer.fit(Task(nn.Sequential(mlp(), nn.Dropout(dropout)), loss), DataLoader(table(), batch_size=16))
    assert trainer.strategy.report().steps == 0


@pytest.mark.parametrize("physical_size", [None, 4])
@pytest.mark.parametrize("skip", [lambda loss: None, lambda loss: 0 * loss], ids=["None", "zero"])
def test_a_step_that_skips_short_batches_is_refused(skip, physical_size):
    def full_only(net, batch):
        return skip(classify(net, batch)) if len(batch[0]) < 16 else classify(net, batch)

    trainer = quiet_trainer(DPStrategy(noise_multiplier=1.0, max_physical_batch_size=physical_size))
    with pytest.raises(PrivacyError, match="noise alone"):
        trainer.fit(Task(mlp(), full_only), DataLoader(table(), batch_size=16, drop_last=True))
    assert trainer.strategy.report().steps == 0


def test_a_loss_with_its_own_noise_is_not_taken_for_coupled():
    def variational(net, batch):
        mean = net(batch[0])
        return F.cross_entropy(mean + torch.randn_like(mean), batch[1]) + mean.square().sum()

    trainer = quiet_trainer()
    trainer.fit(Task(mlp(), variational), DataLoader(table(), batch_size=16))
    assert trainer.strategy.report().steps == 4


@pytest.mark.filterwarnings("ignore:Private gradients are exact but fall back")
@pytest.mark.parametrize(
    "noise", [torch.randn_like, lambda x: torch.rand(x.shape), lambda x: torch.distributions.Normal(x, 1).rsample()]
)
def test_noise_on_selected_rows_is_not_taken_for_coupling_and_does_not_hide_it(noise):
    def denoising(net, batch):
        kept = net(batch[0])[batch[1] > 0]
        return (kept + noise(kept)).square().sum()

    def coupled(net, batch):
        return denoising(net, batch) + mixup(net, batch)

    trainer = quiet_trainer()
    trainer.fit(Task(mlp(), denoising), DataLoader(table(), batch_size=16))
    assert trainer.strategy.report().steps == 4
    with pytest.raises(PrivacyError, match="couples examples"):
        quiet_trainer().fit(Task(mlp(), coupled), DataLoader(table(), batch_size=16))


MASKED_MEANS = {
    "by a number": lambda errors, mask: (errors * mask).sum() / max(mask.sum().item(), 1),
    "in place": lambda errors, mask: (errors * mask).sum().div_(mask.sum() + 1),
    "for each task": lambda errors, mask: ((errors * mask).sum(0) / mask.sum(0).clamp(min=1)).mean(),
    "nanmean": lambda errors, mask: errors.where(mask, torch.nan).nanmean(),
}


@pytest.mark.parametrize("name", MASKED_MEANS)
def test_a_masked_mean_beside_another_term_is_not_taken_for_coupled(name):
    def two_tasks(net, batch):
        return classify(net, batch) + MASKED_MEANS[name](net(batch[0]).square(), batch[0][:, :3] > 0)

    assert_exact(Task(mlp(), two_tasks), table(32))


@pytest.mark.filterwarnings("ignore:Private gradients are exact but fall back")
def test_random_slopes_are_not_taken_for_coupling():
    quiet_trainer().fit(Task(nn.Sequential(mlp(), nn.RReLU())), DataLoader(table(), batch_size=16))
