"""The source is unseeded, so each limit is set where a correct sampler fails about once in a billion runs."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lightning_dp.core import SecretRandom

CHANCE = 1e-9
DTYPES = [torch.float32, torch.float64]


def draw(count, dtype, random=None):
    values = torch.zeros(count, dtype=dtype)
    (random or SecretRandom()).add_normal(values, 1.0)
    return values.double().numpy()


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def normals(request):
    return draw(8_000_000, request.param)


def test_the_distribution_is_normal(normals):
    assert abs(normals.mean()) < 6 / math.sqrt(len(normals))
    assert abs(normals.var() - 1) < 6 * math.sqrt(2 / len(normals))
    assert stats.kstest(normals[:500_000], "norm").pvalue > CHANCE


@pytest.mark.parametrize("threshold", [2, 3, 4, 4.5])
def test_both_tails_have_their_mass(normals, threshold):
    low, high = stats.binom.interval(1 - CHANCE, len(normals), stats.norm.sf(threshold))
    assert low <= (normals > threshold).sum() <= high
    assert low <= (normals < -threshold).sum() <= high


@pytest.mark.parametrize("lag", [1, 1 << 16, 1 << 17], ids=["neighbour", "pair", "block"])
def test_values_are_independent(normals, lag):
    for centred in (normals, (normals**2 - 1) / math.sqrt(2)):
        assert abs(centred[lag:] @ centred[:-lag]) < 6 * math.sqrt(len(normals))


class ZerosFirst(SecretRandom):
    """The rarest draw that there is: every word of the first request is zero."""

    has_drawn = False

    def bytes(self, count):
        had_drawn, self.has_drawn = self.has_drawn, True
        return super().bytes(count) if had_drawn else bytes(count)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_far_tail_goes_on_past_what_one_word_can_reach(dtype):
    values = draw(100_000, dtype, ZerosFirst())
    radii = np.hypot(*values.reshape(2, -1))
    # Past any radius, half its square is exponential.
    assert stats.kstest(radii**2 / 2 - 20 * math.log(2), "expon").pvalue > CHANCE
    assert radii.max() > 6.6


def test_global_seeds_neither_set_it_nor_are_moved_by_it():
    def after_seeding():
        torch.manual_seed(0)
        np.random.seed(0)
        return draw(8, torch.float32), float(torch.rand(())), np.random.rand()

    first, second = after_seeding(), after_seeding()
    assert not np.array_equal(first[0], second[0])
    assert first[1:] == second[1:]


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.sampled_from([0, 1, 2, 7, 131_071, 131_073]), st.floats(0, 1e3), st.floats(1e-3, 1), st.integers(0, 99))
def test_noise_is_added_to_every_value_and_then_scaled(count, std, scale, seed):
    values = torch.arange(count, dtype=torch.float64)
    unit = draw(count, torch.float64, SecretRandom((seed,)))
    expected = (values.numpy() + std * unit) * scale
    SecretRandom((seed,)).add_normal(values, std, scale)
    assert unit.all()
    np.testing.assert_allclose(values.numpy(), expected, rtol=1e-12, atol=1e-9)
