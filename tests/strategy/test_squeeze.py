"""A bare `squeeze()` works as it does on a real batch."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import Task, assert_exact, clipped_sum, mlp, table

LOSSES = {
    "binary": lambda out, y, squeeze: F.binary_cross_entropy_with_logits(squeeze(out[:, :1]), (y > 0).to(out)),
    "scores": lambda out, y, squeeze: F.cross_entropy(squeeze(out[..., None]), y),
    "labels": lambda out, y, squeeze: F.cross_entropy(out, squeeze(y[:, None])),
    "later axis": lambda out, y, squeeze: F.nll_loss(squeeze(out[..., None]).log_softmax(1), y),
}


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
@pytest.mark.parametrize("name", LOSSES)
def test_squeeze_spares_the_batch_axis(name, mode):
    def loss(squeeze):
        return lambda net, batch: LOSSES[name](net(batch[0]), batch[1], squeeze)

    assert_exact(Task(mlp(), loss(torch.Tensor.squeeze)), table(8), oracle_loss=loss(lambda x: x[..., 0]), mode=mode)


def test_a_step_that_runs_as_written_is_left_alone():
    def loss(net, batch):
        return torch.stack([net(x[None]).squeeze().softmax(0)[0] for x in batch[0]]).mean()

    assert_exact(Task(mlp(), loss), table(8))


def test_another_fault_keeps_its_own_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        clipped_sum(Task(mlp(features=5)), table(8), 1.0)
