"""Where the mapping could differ from running alone: indices, aliases and Python numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.engine.helpers import assert_exact, clipped_sum
from tests.engine.test_layers import Wired
from tests.helpers import FALLS_BACK, Task, mlp

may_fall_back = pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}")


def row_by_row(operation):
    return lambda net, batch: sum(operation(net(x), index).sin().sum() for x, index in zip(*batch, strict=True))


@may_fall_back
@pytest.mark.parametrize(
    "operation",
    [
        lambda rows, index: rows.index_fill(0, index, 1.0),
        lambda rows, index: rows.index_fill_(0, index, 1.0),
        lambda rows, index: F.embedding(index + 1, rows, padding_idx=1),
    ],
)
def test_an_index_stays_within_its_own_example(operation):
    data = TensorDataset(torch.randn(8, 3, 4), torch.tensor([[-1], [0]] * 4))
    assert_exact(Task(Wired(lambda m, x: m.a(x), a=mlp()), row_by_row(operation)), data)


@may_fall_back
def test_an_index_out_of_range_does_not_read_the_next_example():
    indices = torch.zeros(40, 1, dtype=torch.long)
    indices[20] = 3
    task = Task(nn.Linear(4, 2), row_by_row(lambda rows, index: F.embedding(index, rows)))
    with pytest.raises(IndexError):
        clipped_sum(task, TensorDataset(torch.randn(40, 3, 4), indices), 1.0)


def test_a_write_through_data_reaches_the_tensor():
    def masked(net, batch):
        scores = net(batch[0])
        scores.data.masked_fill_(batch[0][:, :3] > 0, -3.0)
        return scores.logsumexp(1).mean()

    assert_exact(Task(mlp(), masked), TensorDataset(torch.randn(8, 4)))


def counted_up(x):
    count = x[0].item()
    count += 1
    return count * x[0]


@pytest.mark.parametrize(
    "factor",
    [counted_up, lambda x: (x[0] > 0).item() + (x[1] > 0).item(), lambda x: (x[0].abs() + 9).byte().item() * 100],
)
def test_item_acts_as_a_python_number(factor):
    def loss(net, batch):
        return sum(net(x).square().sum() * factor(x) for x in batch[0])

    assert_exact(Task(mlp(), loss), TensorDataset(torch.randn(12, 4) + 0.5))


def write_to_flattened(image):
    image.flatten(1)[:, ::2] = 0
    return image


def write_behind_reshaped(image):
    flat = image.reshape(len(image), -1)
    image.relu_()
    return flat


def write_to_contiguous(image):
    pixels = image.permute(0, 2, 3, 1).contiguous()
    pixels += 1
    return pixels.flatten(1) * image.flatten(1)


@pytest.mark.parametrize("write", [write_to_flattened, write_behind_reshaped, write_to_contiguous])
def test_views_and_copies_of_an_image_are_as_in_the_users_layout(write):
    net = Wired(lambda m, x: write(m.a(x)), a=nn.Conv2d(3, 4, 3))
    assert_exact(Task(net, lambda net, batch: net(batch[0]).sin().mean()), TensorDataset(torch.randn(6, 3, 6, 6)))
