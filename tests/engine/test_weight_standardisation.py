"""NFNets and BiT standardise their weights with `F.batch_norm`, which sees no data there."""

import pytest
import torch
from timm.layers import ScaledStdConv2d, StdConv2d
from torch import nn
from torch.utils.data import TensorDataset

from lightning_dp import PrivacyError
from tests.helpers import FALLS_BACK, Task, assert_exact, clipped_sum

pytestmark = pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}")


def images():
    return TensorDataset(torch.randn(8, 3, 4, 4), torch.randint(3, (8,)))


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
@pytest.mark.parametrize("layer", [StdConv2d, ScaledStdConv2d])
def test_standardised_weights_are_exact(layer, mode):
    assert_exact(Task(nn.Sequential(layer(3, 4, 3), nn.Flatten(), nn.Linear(64, 3))), images(), mode=mode)


def test_batch_norm_on_images_is_refused_without_buffers_too():
    net = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten(), nn.Linear(48, 3))
    with pytest.raises(PrivacyError, match=r"`net\.0` is BatchNorm"):
        clipped_sum(Task(net), images(), 1.0)
