"""An example's gradient is that of the step on a batch of one. A loss that needs the batch is refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy, PrivacyError
from tests.helpers import Task, assert_exact, classify, mlp, quiet_trainer, table

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 11.0])


def each(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1], reduction="none")


def l2(net):
    return sum(p.square().sum() for p in net.parameters())


def l2_added_one_by_one(net, batch):
    loss = classify(net, batch)
    for parameter in net.parameters():
        loss += 0.1 * parameter.norm()
    return loss


def added_to_a_constant(net, batch):
    loss = torch.tensor(0.0, dtype=batch[0].dtype)
    loss += classify(net, batch)
    return loss


LOSSES = {
    "sum": lambda net, batch: each(net, batch).sum(),
    "per example": each,
    "dict": lambda net, batch: {"loss": classify(net, batch), "logits": net(batch[0])},
    "label smoothing": lambda net, batch: F.cross_entropy(net(batch[0]), batch[1], label_smoothing=0.2),
    "soft labels": lambda net, batch: F.cross_entropy(net(batch[0]), batch[0][:, :3].softmax(1)),
    "one-hot": lambda net, batch: F.binary_cross_entropy_with_logits(net(batch[0]), F.one_hot(batch[1], 3) * 1.0),
    "squared error": lambda net, batch: F.mse_loss(net(batch[0]), batch[0][:, :3]),
    "root of a mean": lambda net, batch: F.mse_loss(net(batch[0]), batch[0][:, :3]).sqrt(),
    "distillation": lambda net, batch: F.kl_div(
        net(batch[0]).log_softmax(1), batch[0][:, :3].softmax(1), reduction="batchmean"
    ),
    "ranking": lambda net, batch: F.margin_ranking_loss(net(batch[0]), batch[0][:, :3], batch[0][:, 1:].sign(), 2.0),
    "soft margin": lambda net, batch: F.soft_margin_loss(net(batch[0]), batch[0][:, :3].sign(), reduction="none"),
    "triplet": lambda net, batch: nn.TripletMarginLoss(swap=True)(*(net(batch[0].roll(k, 1)) for k in range(3))),
    "triplet, several rows each": lambda net, batch: F.triplet_margin_loss(
        *(net(torch.cat([batch[0], -batch[0]]).roll(k, 1)) for k in range(3))
    ),
    "multi-class margin": lambda net, batch: F.multi_margin_loss(
        net(batch[0]), batch[1], p=2, weight=CLASS_WEIGHTS.to(batch[0].dtype)
    ),
    "multi-label margin": lambda net, batch: F.multilabel_margin_loss(
        net(batch[0]), F.pad(batch[1][:, None], (0, 2), value=-1), reduction="sum"
    ),
    "Gaussian": lambda net, batch: F.gaussian_nll_loss(net(batch[0]), batch[0][:, :3], net(-batch[0])[:, 0].exp()),
    "Gaussian, learnt variance": lambda net, batch: F.gaussian_nll_loss(
        net(batch[0]), batch[0][:, :3], net[2].bias.exp().expand(len(batch[0]), 3)
    ),
    "L2 term": lambda net, batch: classify(net, batch) + 0.1 * l2(net),
    "L2 terms, one by one": l2_added_one_by_one,
    "L2 term alone": lambda net, batch: l2(net),
    "added to a constant": added_to_a_constant,
    "weight outside its module": lambda net, batch: classify(net, batch) + (batch[0] @ net[0].weight.T).sin().mean(),
    "scaled by a number": lambda net, batch: classify(net, batch) * (1 + batch[0].new_ones(1).sum().item()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_ordinary_losses_are_exact(name):
    assert_exact(Task(mlp(), LOSSES[name]), table(12))


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_class_weights_still_count(loss, mode):
    def weighted(net, batch):
        return loss(net(batch[0]), batch[1], CLASS_WEIGHTS)

    def oracle(net, batch):
        return CLASS_WEIGHTS[batch[1]] * loss(net(batch[0]), batch[1])

    assert_exact(Task(mlp(), weighted), table(12), oracle_loss=oracle, mode=mode)


def token_mean(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())


def masked_by_hand(net, batch):
    mask = batch[1] >= 0
    losses = F.cross_entropy(net(batch[0]).mT, batch[1].clamp(min=0), reduction="none")
    return (losses * mask).sum() / mask.sum().clamp(min=1) + net(batch[0]).square().mean()


@pytest.mark.parametrize("loss", [token_mean, masked_by_hand])
def test_a_token_mean_is_within_each_example_and_a_fully_masked_one_is_zero(loss):
    labels = torch.randint(3, (12, 6)).where(torch.arange(6) < torch.arange(12)[:, None] % 7, -100)
    assert_exact(Task(mlp(), loss), TensorDataset(torch.randn(12, 6, 4), labels))


def test_a_step_may_return_none_for_some_examples():
    def some(net, batch):
        kept = batch[1] > 0
        return (each(net, batch) * kept).sum() if kept.any() else None

    assert_exact(Task(mlp(), some), table(12))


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
