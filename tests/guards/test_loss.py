"""A step that needs its batch is refused before step 1, and no other step is."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from lightning_dp import PrivacyError
from lightning_dp.guards.startup.loss import refuse_loss_that_needs_its_batch
from tests.helpers import classify, mlp, table


def check(net, loss, data, collate=default_collate, physical_size=16, bf16=False):
    """Returns the size of every batch that the check ran."""
    sizes, reported = [], []

    def step(rows):
        sizes.append(len(rows))
        with torch.autocast("cpu", enabled=bf16):
            return loss(net, collate([data[row] for row in rows]))

    named = dict(net.named_parameters())
    refuse_loss_that_needs_its_batch(
        step, contextlib.nullcontext, named, len(data), 16, physical_size, lambda: reported.append(True)
    )
    assert len(reported) == len(sizes)
    return sizes


def masks():
    y = (torch.rand(64, 1, 16, 16) < torch.rand(64, 1, 1, 1) ** 3).float()
    return TensorDataset(y + torch.randn_like(y), y)


def dice_and_entropy(axes):
    def loss(net, batch):
        z, y = net(batch[0]).float(), batch[1]
        dice = 2 * (z.sigmoid() * y).sum(axes) / (z.sigmoid().sum(axes) + y.sum(axes))
        return 1 - dice.mean() + F.binary_cross_entropy_with_logits(z, y)

    return loss


@pytest.mark.parametrize(("physical_size", "bf16"), [(16, False), (16, True), (4, False), (2, False)])
def test_dice_beside_another_term_is_refused_over_the_batch_but_not_for_each_image(physical_size, bf16):
    net, options = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Dropout(0.1)), (default_collate, physical_size, bf16)
    assert max(check(net, dice_and_entropy((1, 2, 3)), masks(), *options)) == physical_size
    with pytest.raises(PrivacyError, match="couples examples"):
        check(net, dice_and_entropy((0, 1, 2, 3)), masks(), *options)


def rare_class():
    return TensorDataset(torch.randn(2000, 4), (torch.arange(2000) % 100 == 7).long())


def auc_by_selection(net, batch):
    scores = net(batch[0])[:, 0]
    return F.softplus(scores[batch[1] == 0] - scores[batch[1] == 1, None]).sum()


def auc_by_mask(net, batch):
    scores = net(batch[0])[:, 0]
    return (F.softplus(scores - scores[:, None]) * (batch[1][:, None] > batch[1])).sum()


def auc_by_branch(net, batch):
    return auc_by_selection(net, batch) if 0 < batch[1].sum() < len(batch[1]) else 0 * net(batch[0]).sum()


@pytest.mark.parametrize("auc", [auc_by_selection, auc_by_mask, auc_by_branch])
def test_a_ranking_loss_on_a_rare_class_is_refused_alone_and_beside_another_term(auc):
    with pytest.raises(PrivacyError, match="noise alone"):
        check(mlp(), auc, rare_class())
    with pytest.raises(PrivacyError, match="drop that term"):
        check(mlp(), lambda net, batch: classify(net, batch) + auc(net, batch), rare_class())


def test_the_part_that_only_a_batch_trains_is_named():
    def two_heads(net, batch):
        codes = net["projection"](batch[0])
        return classify(net["classifier"], batch) + F.cross_entropy(codes @ codes.T, torch.arange(len(codes)))

    with pytest.raises(PrivacyError, match=r"`projection\."):
        check(nn.ModuleDict({"classifier": mlp(), "projection": nn.Linear(4, 4)}), two_heads, table())


MOSTLY_ZERO = {
    "a hinge": lambda net, batch: F.relu(net(batch[0])[:, 0] + 200 * batch[1] - 100).mean(),
    "a rare class": lambda net, batch: (net(batch[0])[:, 0].square() * batch[1]).sum() / batch[1].sum(),
    "None": lambda net, batch: net(batch[0])[batch[1] > 0].square().mean() if batch[1].any() else None,
    "a rare draw": lambda net, batch: (net(batch[0])[:, 0].square() * (torch.rand(len(batch[0])) < 0.02)).sum(),
    "always zero": lambda net, batch: 0 * classify(net, batch),
}


@pytest.mark.parametrize("name", MOSTLY_ZERO)
def test_a_step_that_is_rightly_zero_for_most_examples_runs(name):
    assert len(check(mlp(), MOSTLY_ZERO[name], rare_class())) > 1


def test_weights_behind_a_layer_of_zeros_may_start_without_a_gradient():
    net = mlp()
    nn.init.zeros_(net[2].weight)
    assert sum(check(net, classify, rare_class())) < 600


def masked_tokens(net, batch):
    chosen = (torch.rand(batch.shape) < 0.4) & (batch > 0)
    corrupted = batch.masked_scatter(chosen, torch.randint(1, 20, (int(chosen.sum()),)))
    return F.cross_entropy(net(corrupted)[chosen], batch[chosen]) + net(batch).square().mean()


def sampled_positions(net, batch):
    losses = [
        F.cross_entropy(logits[picked], row[picked], reduction="sum")
        for logits, row in zip(net(batch), batch, strict=True)
        for picked in [torch.randperm(int(row.count_nonzero()))[:3]]
    ]
    return sum(losses) / len(losses)


def noised(draw):
    def loss(net, batch):
        kept = net(batch)[batch > 0]
        return (kept + torch.as_tensor(draw(kept.shape))).square().mean()

    return loss


OWN_GENERATOR = np.random.default_rng(0)
ON_SENTENCES = {
    "masked tokens": masked_tokens,
    "sampled positions": sampled_positions,
    "NumPy": noised(lambda shape: np.random.normal(size=shape)),
    "Python": noised(lambda shape: [[random.gauss(0, 1)] for _ in range(shape[0])]),
    "its own generator": noised(lambda shape: OWN_GENERATOR.normal(size=shape)),
    "unmasked padding": lambda net, batch: net(batch).mean(1).square().mean(),
}


@pytest.mark.parametrize("physical_size", [16, 2])
@pytest.mark.parametrize("name", ON_SENTENCES)
def test_draws_within_examples_run_behind_a_collator_that_sorts_and_pads(name, physical_size):
    def collate(items):
        return nn.utils.rnn.pad_sequence(sorted(items, key=len), batch_first=True)

    net = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.2), nn.Linear(8, 20))
    sentences = [torch.randint(1, 20, (4 + row % 9,)) for row in range(48)]
    assert max(check(net, ON_SENTENCES[name], sentences, collate, physical_size)) == physical_size


def selected_error(net, batch):
    kept = batch[1] > 0
    return F.mse_loss(net(batch[0])[kept], batch[0][kept, :3]) if kept.any() else 0


def focal_on_the_mean(net, batch):
    entropy = classify(net, batch)
    return (1 - (-entropy).exp()) ** 2 * entropy


RESCALED = {
    "a fused mean over selected rows": selected_error,
    "a learnt task weight": lambda net, batch: selected_error(net, batch) / net[0].bias[0].exp() + net[0].bias[0],
    "a root of a mean": lambda net, batch: F.mse_loss(net(batch[0]), batch[0][:, :3]).sqrt(),
    "a norm": lambda net, batch: (net(batch[0]) - batch[0][:, :3]).norm(),
    "a function of one mean": focal_on_the_mean,
}


@pytest.mark.parametrize("name", RESCALED)
def test_a_term_that_the_batch_only_rescales_runs_beside_another(name):
    assert check(mlp(), lambda net, batch: classify(net, batch) + RESCALED[name](net, batch), table())


def test_one_number_for_an_example_is_not_taken_for_a_total():
    def three_terms(net, batch):
        scores, kept = net(batch[0])[:, 0], batch[1] == 0
        selected = F.mse_loss(scores[kept], batch[0][kept, 0]) + scores[kept].exp().mean() if kept.any() else 0
        return scores.square().mean() + F.softplus(scores).mean() + selected

    for _ in range(5):
        assert check(mlp(), three_terms, table(), physical_size=4)


def test_keeping_the_hardest_examples_runs():
    def hardest(net, batch):
        return F.cross_entropy(net(batch[0]), batch[1], reduction="none").topk(-(-len(batch[1]) // 2)).values.mean()

    assert check(mlp(), hardest, table())


def test_an_ordinary_step_takes_ten_passes_and_leaves_the_random_numbers_alone():
    net, data = mlp(), rare_class()
    before = torch.get_rng_state(), random.getstate()
    assert len(check(net, classify, data)) <= 10
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
