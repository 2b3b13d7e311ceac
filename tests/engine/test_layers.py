"""Every layer's clipped sum equals the one-example loop, on the fast path."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from lightning_dp import fix_model
from tests.engine.helpers import assert_exact
from tests.helpers import Task

ROWS = 6


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / shape[-1] ** 0.5)


def wavy_loss(net, batch):
    output = net(batch[0])
    output = output[0] if isinstance(output, tuple) else output
    return torch.sin(output.flatten() * 2 + torch.arange(output.numel(), device=output.device) % 7).mean()


def floats(*shape):
    return lambda: torch.randn(ROWS, *shape)


def ids(*shape, below=9):
    return lambda: torch.randint(below, (ROWS, *shape))


def frozen_batch_norm():
    layer = nn.BatchNorm2d(3)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return fix_model(nn.Sequential(nn.Conv2d(2, 3, 3), layer, nn.ReLU(inplace=True)))


def tied_language_model(vocabulary, width):
    return Wired(lambda m, x: F.linear(m.table(x).tanh(), m.table.weight), table=nn.Embedding(vocabulary, width))


def residual_in_place(m, x):
    y = m.a(x)
    y += x
    y[..., 0] = 0
    return m.b(y.relu_())


def filled_in_a_loop(m, x):
    out = torch.zeros(len(x), 3, 4, dtype=x.dtype, device=x.device)
    for t in range(3):
        out[:, t] = m.a(x[:, t])
    return out


def written_through_a_view(m, x):
    y = m.a(x)
    y.view(len(y), -1)[:, :5] *= 3
    return y


def cells(m, x):
    state, hidden = None, None
    for t in range(3):
        state = m.lstm(x[:, t], state)
        hidden = m.gru(state[0], hidden)
    return m.rnn(hidden)


LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), floats(5)),
    "linear, few positions": (lambda: nn.Linear(40, 30), floats(3, 40)),
    "linear, many positions": (lambda: nn.Linear(4, 3, bias=False), floats(2, 9, 4)),
    "linear, large enough for oneDNN": (
        lambda: nn.Sequential(nn.Linear(200, 300), nn.Linear(300, 200)),
        floats(20, 200),
    ),
    "time first, as long as the batch": (
        lambda: Wired(lambda m, x: m.a(x.transpose(0, 1)), a=nn.Linear(40, 30)),
        floats(ROWS, 40),
    ),
    "slices flattened into the batch": (
        lambda: Wired(lambda m, x: m.a(x.flatten(0, 1)), a=nn.Conv2d(2, 3, 3)),
        floats(4, 2, 5, 5),
    ),
    "matmul": (lambda: Wired(lambda m, x: (x @ m.a) @ m.b.T, a=weight(30, 20), b=weight(25, 20)), floats(2, 30)),
    "matmul from the left": (lambda: Wired(lambda m, x: m.a @ x, a=weight(20, 30)), floats(30, 2)),
    "addmm": (lambda: Wired(lambda m, x: torch.addmm(m.b, x, m.a), a=weight(5, 4), b=weight(4)), floats(5)),
    "layer called twice": (lambda: Wired(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(30, 30)), floats(2, 30)),
    "tied autoencoder": (
        lambda: Wired(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.t()), a=nn.Linear(30, 20)),
        floats(30),
    ),
    "tied embedding, factored": (lambda: tied_language_model(50, 24), ids(5)),
    "tied embedding, written out": (lambda: tied_language_model(9, 3), ids(12)),
    "in-place writes": (lambda: Wired(residual_in_place, a=nn.Linear(4, 4), b=nn.Linear(4, 2)), floats(3, 4)),
    "filling a new tensor": (lambda: Wired(filled_in_a_loop, a=nn.Linear(4, 4)), floats(3, 4)),
    "view of a convolution": (
        lambda: Wired(lambda m, x: m.a(x).view(len(x), -1), a=nn.Conv2d(2, 3, 3)),
        floats(2, 5, 5),
    ),
    "write through a view": (lambda: Wired(written_through_a_view, a=nn.Conv2d(2, 3, 3)), floats(2, 5, 5)),
    "conv1d": (lambda: nn.Conv1d(3, 4, 3, stride=2, padding=1), floats(3, 10)),
    "conv1d, grouped and dilated": (lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2), floats(4, 9)),
    "conv1d, then a write through a view": (lambda: Wired(written_through_a_view, a=nn.Conv1d(2, 3, 3)), floats(2, 7)),
    "conv1d, sixteen filters": (lambda: nn.Sequential(nn.Conv1d(3, 16, 3), nn.ReLU(inplace=True)), floats(3, 30)),
    "conv1d, then means": (
        lambda: Wired(
            lambda m, x: m.a(x).mean(-1, keepdim=True) * torch.mean(m.a(x), (1, 2), True), a=nn.Conv1d(3, 4, 3)
        ),
        floats(3, 10),
    ),
    "conv2d, dilated": (lambda: nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (2, 1)), floats(3, 9, 8)),
    "conv2d, few positions": (lambda: nn.Conv2d(16, 32, 3, padding=1), floats(16, 2, 3)),
    "conv2d, reflected": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), floats(2, 5, 5)),
    "conv2d, same with an even kernel": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same"), floats(2, 5, 5)),
    "conv2d, grouped": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), floats(4, 6, 6)),
    "conv2d, twice": (lambda: Wired(lambda m, x: m.a(m.a(x)), a=nn.Conv2d(16, 16, 2)), floats(16, 3, 3)),
    "conv2d, channels-last weights": (
        lambda: nn.Conv2d(16, 32, 2).to(memory_format=torch.channels_last),
        floats(16, 2, 3),
    ),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, padding=(0, 1, 0)), floats(2, 3, 4, 3)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), floats(3, 4, 4)),
    "transposed, grouped and dilated": (
        lambda: nn.ConvTranspose1d(4, 2, 3, 1, 1, 1, groups=2, dilation=2),
        floats(4, 5),
    ),
    "transposed and dilated": (lambda: nn.ConvTranspose1d(4, 2, 3, 1, 1, 1, dilation=2), floats(4, 5)),
    "embedding, one id": (lambda: nn.Embedding(9, 4), ids()),
    "embedding, repeated ids": (lambda: nn.Embedding(9, 4, padding_idx=1), ids(7, below=4)),
    "embedding, scaled by frequency": (lambda: nn.Embedding(9, 4, scale_grad_by_freq=True), ids(7, below=4)),
    "indexed tables": (
        lambda: Wired(
            lambda m, x: m.a[x - 4] + m.b[x][..., None] + m.c[x[:, 0]].sum(1, keepdim=True),
            a=weight(9, 4),
            b=weight(9),
            c=weight(9, 2, 4),
        ),
        ids(3),
    ),
    "embedding, sparse": (lambda: nn.Embedding(9, 4, sparse=True), ids(3)),
    "broadcast positions": (
        lambda: Wired(lambda m, x: x + m.a(torch.arange(ROWS, device=x.device)), a=nn.Embedding(9, 4)),
        floats(ROWS, 4),
    ),
    "class token": (
        lambda: Wired(lambda m, x: torch.cat([m.a.expand(len(x), -1, -1), x], 1).cumsum(1), a=weight(1, 1, 4)),
        floats(3, 4),
    ),
    **{
        f"bag, {mode}": (lambda mode=mode: nn.EmbeddingBag(9, 4, mode=mode, padding_idx=0), ids(5))
        for mode in ("sum", "mean", "max")
    },
    "bags with offsets": (
        lambda: Wired(lambda m, x: m.a(x[0], torch.tensor([0, 2, 2], device=x.device)), a=nn.EmbeddingBag(9, 4)),
        ids(5),
    ),
    "layer norm": (lambda: nn.LayerNorm((3, 4)), floats(2, 3, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), floats(3, 4)),
    "group norms, frozen and plain": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4).requires_grad_(False), nn.Tanh(), nn.GroupNorm(1, 4, affine=False)
        ),
        floats(2, 4, 4),
    ),
    "group norm": (lambda: nn.Sequential(nn.Conv2d(2, 4, 2, bias=False), nn.GroupNorm(2, 4)), floats(2, 4, 4)),
    "group norm on features": (lambda: nn.GroupNorm(2, 8), floats(8)),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True), floats(3, 5)),
    "frozen batch norm": (frozen_batch_norm, floats(2, 5, 5)),
    "prelu": (lambda: nn.PReLU(3), floats(3, 5)),
    "self-attention": (
        lambda: Wired(lambda m, x: m.a(x, x, x), a=nn.MultiheadAttention(16, 2, batch_first=True)),
        floats(3, 16),
    ),
    "cross-attention": (
        lambda: Wired(
            lambda m, x: m.a(x[:, :1], x[:, 1:], x[:, 1:] * 2),
            a=nn.MultiheadAttention(16, 2, batch_first=True, add_bias_kv=True),
        ),
        floats(3, 16),
    ),
    "lstm": (lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True), floats(ROWS, 3)),
    "lstm, projected, time first": (
        lambda: Wired(lambda m, x: m.a(x.transpose(0, 1)), a=nn.LSTM(3, 20, proj_size=8, bias=False)),
        floats(2, 3),
    ),
    "gru": (lambda: nn.GRU(3, 20, 2, batch_first=True), floats(4, 3)),
    "rnn": (lambda: nn.RNN(3, 5, nonlinearity="relu", batch_first=True), floats(4, 3)),
    "cells": (lambda: Wired(cells, lstm=nn.LSTMCell(3, 4), gru=nn.GRUCell(4, 5), rnn=nn.RNNCell(5, 2)), floats(3, 3)),
    "unused parameter": (lambda: Wired(lambda m, x: m.a(x), a=nn.Linear(4, 3), b=nn.Linear(2, 2)), floats(4)),
    **{
        f"checkpointing, reentrant={reentrant}": (
            lambda r=reentrant: Wired(
                lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=r),
                a=nn.Linear(4, 4),
                b=nn.Sequential(nn.Linear(4, 3), nn.GELU()),
            ),
            floats(4),
        )
        for reentrant in (False, True)
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_clipped_sum_equals_the_one_example_loop(name):
    layer, inputs = LAYERS[name]
    assert_exact(Task(layer(), wavy_loss), TensorDataset(inputs()))


@pytest.mark.parametrize(
    "name", ["linear", "tied embedding, factored", "embedding, sparse", "checkpointing, reentrant=True"]
)
def test_one_by_one_mode_gives_the_same(name):
    layer, inputs = LAYERS[name]
    assert_exact(Task(layer(), wavy_loss), TensorDataset(inputs()), mode="one_by_one")


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("groups", [2, 4], ids=["group norm", "instance norm"])
def test_a_large_mean_does_not_spoil_the_variance_after_a_convolution(rank, groups):
    convolution = getattr(nn, f"Conv{rank}d")(2, 4, 3)
    nn.init.constant_(convolution.bias, 20).requires_grad_(False)
    norm = nn.GroupNorm(2, 4) if groups == 2 else getattr(nn, f"InstanceNorm{rank}d")(4, affine=True)
    net = nn.Sequential(convolution, norm, nn.ReLU(inplace=True))
    assert_exact(Task(net, wavy_loss), TensorDataset(torch.randn(ROWS, 2, *[(400,), (20, 20)][rank - 1])))
