"""NFNets and BiT standardise their weights with `F.batch_norm`, which sees no data there."""

import pytest
import torch
from timm.layers import ScaledStdConv2d, StdConv2d
from torch import nn
from torch.utils.data import TensorDataset

from tests.engine.helpers import assert_exact
from tests.helpers import FALLS_BACK, Task

pytestmark = pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}")


def images():
    return TensorDataset(torch.randn(8, 3, 4, 4), torch.randint(3, (8,)))


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
@pytest.mark.parametrize("layer", [StdConv2d, ScaledStdConv2d])
def test_standardised_weights_are_exact(layer, mode):
    assert_exact(Task(nn.Sequential(layer(3, 4, 3), nn.Flatten(), nn.Linear(64, 3))), images(), mode=mode)
