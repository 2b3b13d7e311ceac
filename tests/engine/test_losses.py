"""An example's gradient is that of the step on a batch of one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.engine.helpers import assert_exact
from tests.helpers import Task, classify, mlp, table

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


def masked_tokens():
    labels = torch.randint(3, (12, 6)).where(torch.arange(6) < torch.arange(12)[:, None] % 7, -100)
    return TensorDataset(torch.randn(12, 6, 4), labels)


@pytest.mark.parametrize("loss", [token_mean, masked_by_hand])
def test_a_token_mean_is_within_each_example_and_a_fully_masked_one_is_zero(loss):
    assert_exact(Task(mlp(), loss), masked_tokens())


def without_class_zero(net, batch):
    kept = batch[1] > 0
    return (each(net, batch) * kept).sum() if kept.any() else None


def test_a_step_may_return_none_for_some_examples():
    assert_exact(Task(mlp(), without_class_zero), table(12))
