"""No record may change which examples share a Python or NumPy random number."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy
from tests.helpers import FALLS_BACK, Gradients, Task, quiet_trainer


@pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}")
@pytest.mark.parametrize("source", [random, np.random])
@pytest.mark.parametrize(("marked", "physical_size"), [(1.0, None), (9.0, None), (1.0, 4)])
def test_a_coin_holds_for_the_whole_step_however_it_runs(source, marked, physical_size):
    def flipped(net, batch):
        if (batch[0] > 5).any():
            batch[0].numpy()  # sends the batch down the one-by-one route
        return net(batch[0]).sum() * int(source.choice([-1, 1]))

    values, seen = torch.ones(16, 1), Gradients()
    values[12] = marked
    strategy = DPStrategy(noise_multiplier=0.0, max_physical_batch_size=physical_size)
    task = Task(nn.Linear(1, 1, bias=False), flipped)
    quiet_trainer(strategy, [seen], max_steps=30).fit(task, DataLoader(TensorDataset(values), batch_size=16))
    assert {round(float(step), 3) for step in seen.steps} == {-1.0, 1.0}
