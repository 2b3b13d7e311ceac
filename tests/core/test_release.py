import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp import PrivacyError
from lightning_dp.accounting import Ledger
from lightning_dp.core import Noise, SecretRandom, release_mean, release_step
from lightning_dp.engine import ClippedSum
from tests.strategy.helpers import assert_spread


def planned(steps):
    ledger = Ledger()
    terms = {"units": 100, "unit": "row", "batch_size": 10, "steps_per_epoch": 10, "accountant": "rdp"}
    ledger.plan_training(steps=steps, noise_multiplier=1.5, decay=None, budget=None, **terms)
    return ledger


def release(total, ledger, count_share):
    no_journal, alone = SimpleNamespace(write=lambda: None), SimpleNamespace(world_size=1, add_up=lambda values: None)
    return release_step(total, ledger, no_journal, torch.ones(1), count_share, Noise(SecretRandom()), alone).unclipped


def test_the_counts_noise_is_sigma_over_twice_the_root_of_its_share():
    ledger, total, bound = planned(None), ClippedSum([torch.zeros(1)]), torch.tensor(3.0)
    counts = []
    for _ in range(60_000):  # six standard errors come to 1.7%
        total.restart(bound)
        counts.append((float(release(total, ledger, 0.05)) - 0.5) * 10)
    assert_spread(torch.tensor(counts), 1.5 / (2 * math.sqrt(0.05)))


def test_nothing_is_released_past_the_plan():
    ledger, total = planned(1), ClippedSum([torch.zeros(1)])
    total.restart(torch.tensor(1.0))
    release(total, ledger, 0.0)
    with pytest.raises(PrivacyError, match="Step 2 was not planned"):
        release(total, ledger, 0.0)
    assert ledger.steps == 1


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(), min_size=3, max_size=3), st.floats(1e-3, 1e3))
def test_no_vector_moves_a_means_sum_by_more_than_the_bound(vector, bound):
    mean = release_mean(torch.tensor([vector], dtype=torch.float64), bound, 0.0, SecretRandom())
    assert mean.norm() <= bound * (1 + 1e-12)
