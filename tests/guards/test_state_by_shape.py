"""State that a model builds from the shape or the values of its batch."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import Gradients, Task, mlp, quiet_trainer, table


def sequences(lengths):
    return DataLoader([(torch.randn(length, 4), row % 3) for row, length in enumerate(lengths)], 1)


class Growing(nn.Module):
    """As with dynamic RoPE, what it keeps from a long row changes its answer for a short one."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.register_buffer("positions", torch.ones(1, 1))

    def forward(self, rows):
        if rows.shape[1] > len(self.positions):
            self.positions = torch.linspace(0, 1, rows.shape[1])[:, None]
        return self.layers(rows + self.positions[: rows.shape[1]]).mean(1)


def test_a_cache_that_follows_only_shapes_is_not_taken_for_carried_data():
    seen = Gradients()
    quiet_trainer(callbacks=[seen]).fit(Task(Growing()), sequences([30, 5, 6, 7]))
    assert len(seen.steps) == 4


def test_the_width_that_a_table_was_padded_to_is_not_saved():
    net = Growing()
    quiet_trainer().fit(Task(net), DataLoader(TensorDataset(torch.randn(8, 137, 4), torch.zeros(8).long()), 4))
    assert len(net.positions) == 2


def test_a_lazy_scale_behind_a_zero_head_is_built_for_the_real_size():
    class Scaled(nn.Module):
        scale = None

        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 3)
            nn.init.zeros_(self.head.weight)

        def forward(self, rows):
            self.scale = self.scale or rows.shape[1] ** -0.5
            return self.head(rows.sum(1) * self.scale)

    quiet_trainer().fit(Task(net := Scaled()), sequences([64] * 4))
    assert net.scale == 1 / 8


def test_a_running_statistic_that_only_eval_reads_never_becomes_nan():
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.scale = mlp(), 1.0

        def forward(self, rows):
            if not self.training:
                return self.layers(rows / self.scale)
            self.scale = 0.9 * self.scale + 0.1 * rows.abs().max()
            return self.layers(rows)

    with pytest.warns(UserWarning, match="reads in eval mode.*`scale`"):
        quiet_trainer().fit(Task(net := Tracking()), DataLoader(table(), 16))
    assert net.scale == 1.0
