import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp import PrivacyError
from lightning_dp.accounting import Ledger, Receipt
from lightning_dp.core import Noise, SecretRandom, release_mean, release_step
from lightning_dp.core.processes import OneProcess
from lightning_dp.engine import ClippedSum
from tests.strategy.helpers import assert_spread


def planned(steps):
    ledger = Ledger()
    terms = {"units": 100, "unit": "row", "batch_size": 10, "steps_per_epoch": 10, "accountant": "rdp"}
    ledger.plan_training(steps=steps, noise_multiplier=1.5, decay=None, budget=None, **terms)
    return ledger


def release(total, ledger, count_share):
    terms = torch.ones(1), count_share, Noise(SecretRandom()), OneProcess(torch.device("cpu"))
    return release_step(total, ledger.book_step(), ledger.plan.batch_size, *terms).unclipped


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
    mean = release_mean(torch.tensor([vector], dtype=torch.float64), bound, Receipt(0.0), SecretRandom())
    assert mean.norm() <= bound * (1 + 1e-12)


def test_a_receipt_pays_for_one_release_and_its_copy_for_none():
    receipt = planned(1).book_step()
    assert not isinstance(copy.deepcopy(receipt), Receipt)
    release_mean(torch.ones(3, 1), 1.0, receipt, SecretRandom())
    with pytest.raises(PrivacyError, match="paid for a release already"):
        release_mean(torch.ones(3, 1), 1.0, receipt, SecretRandom())


def test_the_parts_of_a_receipt_add_up_to_it():
    assert sum(part**-2 for part in Receipt(1.5).split(7)) == pytest.approx(1.5**-2)
