"""Removing any one record moves the clipped sum by at most C: for drawn models, extreme records and low precision."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset

from lightning_dp.engine.arithmetic import squared_norms
from tests.engine.helpers import assert_exact, clipped_sum
from tests.engine.test_layers import Wired
from tests.helpers import Task, clip_and_sum, example_gradients, mlp, relative_error, table

SLACK = 1 + 1e-4
ROWS = 5


def in_place_residual(m, x):
    y = m.a(x)
    y += x
    return y.relu_() + 0.1 * x


def along_time(layer):
    return Wired(lambda m, x: m.a(x.mT).mT, a=layer)


# Each block maps [batch, time, width] to the same shape.
BLOCKS = {
    "linear": lambda w, flag: nn.Sequential(nn.Linear(w, w, bias=flag), nn.Tanh()),
    "in place": lambda w, flag: Wired(in_place_residual, a=nn.Linear(w, w, bias=flag)),
    "time first": lambda w, flag: Wired(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=nn.Linear(w, w)),
    "flattened": lambda w, flag: Wired(lambda m, x: m.a(x.flatten(0, 1)).view(x.shape), a=nn.Linear(w, w)),
    "tied": lambda w, flag: Wired(lambda m, x: m.a(x).tanh() @ m.a.weight, a=nn.Linear(w, w + flag)),
    "convolution": lambda w, flag: along_time(nn.Conv1d(w, w, 3, padding=1 + flag, dilation=1 + flag)),
    "grouped": lambda w, flag: along_time(
        nn.Conv1d(w, w, 3, padding=1, groups=2, padding_mode="replicate" if flag else "zeros")
    ),
    "layer norm": lambda w, flag: nn.LayerNorm(w, bias=flag),
    "group norm": lambda w, flag: along_time(nn.GroupNorm(1, w, affine=flag)),
    "attention": lambda w, flag: Wired(
        lambda m, x: x + m.a(x, x, x, need_weights=flag)[0], a=nn.MultiheadAttention(w, 2, batch_first=True)
    ),
    "recurrent": lambda w, flag: Wired(lambda m, x: m.a(x)[0], a=(nn.GRU if flag else nn.LSTM)(w, w, batch_first=True)),
}
LOSSES = {
    "mean": lambda net, logits, y: F.cross_entropy(logits.mT, y),
    "sum": lambda net, logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum"),
    "ignoring": lambda net, logits, y: F.cross_entropy(logits.mT, y, ignore_index=0) + logits.mean(),
    "squared": lambda net, logits, y: (logits - y[..., None]).square().mean(),
    "L2": lambda net, logits, y: F.cross_entropy(logits.mT, y) + 0.01 * sum(p.square().sum() for p in net.parameters()),
}


class Drawn(nn.Module):
    def __init__(self, width, blocks, order, tied):
        super().__init__()
        self.table, self.head = nn.Embedding(30, width, padding_idx=1), nn.Linear(width, 30)
        self.blocks = nn.ModuleList(BLOCKS[name](width, flag) for name, flag in blocks)
        self.order = order
        if tied:
            self.head.weight = self.table.weight

    def forward(self, x, ids):
        x = x + self.table(ids)
        for index in self.order:
            x = self.blocks[index % len(self.blocks)](x)
        return self.head(x * 0.3)


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    width, time = draw(st.sampled_from([6, 24])), draw(st.sampled_from([1, 2, ROWS, 14]))
    blocks = draw(st.lists(st.tuples(st.sampled_from(list(BLOCKS)), st.booleans()), min_size=1, max_size=3))
    order = draw(st.lists(st.integers(0, 2), min_size=1, max_size=4))  # may skip blocks and reuse them
    loss = LOSSES[draw(st.sampled_from(list(LOSSES)))]
    task = Task(Drawn(width, blocks, order, draw(st.booleans())), lambda net, b: loss(net, net(*b[:2]), b[2]))
    data = torch.randn(ROWS, time, width), torch.randint(6, (ROWS, time)), torch.randint(1, 30, (ROWS, time))
    return task, TensorDataset(*data)


def drawn(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def movement(task, data, clip, row=0, **options):
    rest = Subset(data, [index for index in range(len(data)) if index != row])
    return float((clipped_sum(task, data, clip, **options) - clipped_sum(task, rest, clip, **options)).norm()) / clip


@drawn(150)
@given(problems())
def test_drawn_models_match_the_loop(problem):
    assert_exact(*problem)


@drawn(100)
@given(problems(), st.sampled_from([1, 1e4, 1e12, 1e25, 3e38, 1e-30, torch.inf, torch.nan]), st.integers(0, ROWS - 1))
def test_removing_any_record_moves_the_sum_by_at_most_c(problem, scale, row):
    task, data = problem
    data.tensors[0][row] *= scale
    assert movement(task, data, clip=0.01, row=row) <= SLACK


@drawn(60)
@given(problems(), st.sampled_from([1, 1e4, 1e25, torch.nan]), st.sampled_from(["bf16-mixed", "bf16-true"]))
def test_bf16_rounding_never_pushes_a_contribution_above_c(problem, scale, precision):
    """Measured where it is summed: with bf16 weights, `.grad` is rounded after the noise."""
    task, data = problem
    data.tensors[0][0] *= scale
    moved = clipped_sum(task, Subset(data, [0]), 0.01, precision=precision).norm() / 0.01
    assert moved <= (SLACK if precision == "bf16-mixed" else 1 + 2**-8)
    assert scale != 1 or moved > 0.99


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("size", [1e1, 1e3, 1e5])
@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_near_equal_inputs_cannot_cancel_their_way_past_the_clip(precision, size, gap):
    def pairwise(net, batch):
        return (net(batch[0]) - net(batch[1])).sum()

    first = torch.randn(4, 64) * size
    task, data = Task(nn.Linear(64, 64), pairwise), TensorDataset(first, first + torch.randn(4, 64) * size * gap)
    assert max(movement(task, data, 1e-4, row, precision=precision) for row in range(4)) <= SLACK
    if precision == "32-true":
        assert_exact(task, data)


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
def test_a_non_finite_example_counts_as_zero_and_a_huge_one_is_clipped(mode):
    task, data = Task(mlp()), table(8)
    data.tensors[0][0, 0], data.tensors[0][1, 1] = torch.nan, torch.inf
    data.tensors[0][2:4] *= 1e24
    expected = clip_and_sum(example_gradients(task, data), 0.5)
    assert relative_error(clipped_sum(task, data, 0.5, mode=mode), expected) < 1e-5


def test_reduced_precision_products_do_not_loosen_the_bound():
    task, data = (
        Task(nn.Linear(256, 256), lambda net, b: net(b[0]).sum()),
        TensorDataset(torch.ones(1, 64, 256) * 1.003),
    )
    torch.set_float32_matmul_precision("medium")
    try:
        assert clipped_sum(task, data, 1.0).norm() == pytest.approx(1, abs=1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_norm_of_millions_of_numbers_is_accurate():
    net = Wired(lambda m, x: (m.a * x).sum(), a=nn.Parameter(torch.zeros(4_000_000)))
    total = clipped_sum(Task(net, lambda net, batch: net(batch[0])), TensorDataset(torch.full((1, 1), 0.37)), 1.0)
    assert total.norm() == pytest.approx(1, abs=2e-5)


def test_small_numbers_beside_a_large_one_count_in_any_memory_layout():
    rows = torch.full((4096, 2), 0.98 * 2**-12).T
    rows[:, 0] = 1
    assert float(squared_norms(rows)[0]) == pytest.approx(float(rows[0].double().square().sum()), rel=5e-5)


@pytest.mark.parametrize("positions", [1, 2])
def test_a_huge_input_with_a_vanishing_gradient_cannot_underflow_past_the_clip(positions):
    task = Task(nn.Linear(4, 64, bias=False), lambda net, batch: net(batch[0]).sum() * 2e-23)
    moved = clipped_sum(task, TensorDataset(torch.full((1, positions, 4), 5e18)), 1e-5).norm()
    assert moved == pytest.approx(1e-5, rel=1e-4)
