"""A model that checkpoints its activations keeps as few in memory as it does without privacy."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from tests.helpers import Task, clip_and_sum, clipped_sum, example_gradients, relative_error

LIVE = {"now": 0, "most": 0}


def counted_tanh(rows):
    """Counts how many rows of its outputs are in memory at once."""
    output = rows.tanh()
    whole = torch.func.debug_unwrap(output)
    count = whole.numel() // 8
    LIVE["now"] += count
    LIVE["most"] = max(LIVE.values())
    weakref.finalize(whole.untyped_storage(), lambda: LIVE.update(now=LIVE["now"] - count))
    return output


class Deep(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(nn.Linear(8, 8) for _ in range(9)), reentrant

    def forward(self, rows):
        rows = self.layers[0](rows)
        for layer in self.layers[1:]:
            rows = checkpoint(lambda x, layer=layer: counted_tanh(layer(x)) * 2, rows, use_reentrant=self.reentrant)
        return rows.square().sum()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("rows", [1, 64])
def test_the_sum_is_exact_with_at_most_two_layers_of_the_batch_in_memory(rows, reentrant):
    task, data = Task(Deep(reentrant), lambda net, batch: net(batch[0])), TensorDataset(torch.randn(rows, 8))
    expected = clip_and_sum(example_gradients(task, data), 1.0)
    LIVE.update(most=0)
    assert relative_error(clipped_sum(task, data, 1.0), expected) < 1e-5
    assert LIVE["most"] <= 2 * rows
