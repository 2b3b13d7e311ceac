import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lightning_dp.core import SecretRandom, poisson_sample


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.8])
def test_every_subset_has_the_probability_of_independent_coins(rate):
    random, draws = SecretRandom(), 20_000
    subsets = [(1 << poisson_sample(3, rate, random)).sum() for _ in range(draws)]
    sizes = np.array([subset.bit_count() for subset in range(8)])
    expected = draws * rate**sizes * (1 - rate) ** (3 - sizes)
    assert stats.chisquare(np.bincount(subsets, minlength=8), expected).pvalue > 1e-9


def test_sizes_are_binomial_and_positions_even_in_a_large_population():
    random, units = SecretRandom(), 10**9
    samples = [poisson_sample(units, 1e-7, random) for _ in range(5000)]
    sizes = np.array([len(sample) for sample in samples])
    assert abs(sizes.mean() - 100) < 6 * np.sqrt(100 / len(sizes))
    assert abs(sizes.var() / 100 - 1) < 6 * np.sqrt(2 / len(sizes))
    assert stats.kstest(np.concatenate(samples) / units, "uniform").pvalue > 1e-9


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 10_000), st.floats(1e-12, 1), st.integers(0, 99))
def test_a_sample_lists_units_once_and_in_order(units, rate, seed):
    sample = poisson_sample(units, rate, SecretRandom((seed,)))
    assert (np.diff(sample, prepend=-1, append=units) > 0).all()
    assert rate < 1 or len(sample) == units
