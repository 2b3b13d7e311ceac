import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_dp import AugmentationMultiplicity, DPStrategy, PrivacyUnits
from tests.helpers import Gradients, Task, quiet_trainer
from tests.strategy.helpers import linear_task


class Turning(Dataset):
    """Successive fetches of a row are 8 times successive unit vectors, of four."""

    def __init__(self):
        self.fetches = [0] * 6

    def __len__(self):
        return 6

    def __getitem__(self, row):
        self.fetches[row] += 1
        return (8 * torch.eye(24)[4 * row + self.fetches[row] % 4],)


def step(task, data, views, sigma=0.0, **options):
    seen = Gradients()
    trainer = quiet_trainer(DPStrategy(sigma, **options), [seen, AugmentationMultiplicity(views)], max_steps=1)
    trainer.fit(task, DataLoader(data, len(data)))
    return seen.steps[0] * len(data), trainer.strategy.report()


@pytest.mark.parametrize("physical", [None, 3, 100])
@pytest.mark.parametrize("rows_per_unit", [1, 2])
def test_views_are_averaged_and_then_clipped_once(physical, rows_per_unit):
    data = Turning() if rows_per_unit == 1 else PrivacyUnits(Turning(), [0, 0, 1, 1, 2, 2])
    total, _ = step(linear_task(24), data, 4, max_physical_batch_size=physical)
    assert total.tolist() == pytest.approx([(4 * rows_per_unit) ** -0.5] * 24)


def test_augmentation_in_the_step_differs_between_views():
    task = Task(linear_task(4000).net, lambda net, batch: net(batch[0] + torch.randn_like(batch[0])).sum())
    total, _ = step(task, TensorDataset(torch.zeros(4, 4000)), 16, max_grad_norm=1e3)
    assert float(total.std()) == pytest.approx((4 / 16) ** 0.5, rel=0.08)


def test_epsilon_and_the_unit_do_not_change():
    assert step(linear_task(24), Turning(), 1, sigma=1.0)[1] == step(linear_task(24), Turning(), 4, sigma=1.0)[1]


def test_augmentation_that_views_would_share_is_pointed_out():
    task = Task(linear_task(4).net, lambda net, batch: net(batch[0] * np.random.rand()).sum())
    with pytest.warns(UserWarning, match="all views of an example share"):
        step(task, TensorDataset(torch.ones(4, 4)), 2)
