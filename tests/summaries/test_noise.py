"""The noise is secret and cannot be seeded, so each statistical test allows a false alarm once in a million runs."""

import math

import numpy as np
import pytest
from scipy import stats

from lightning_dp import summary_report
from lightning_dp.summaries.discrete_noise import DiscreteNoise
from lightning_dp.summaries.distributions import DiscreteGaussian, DiscreteLaplace
from tests.summaries.exact import frame

KEYS = 20_000
RARE = 1e-6


@pytest.fixture(scope="module", params=["laplace", "gaussian"])
def released(request):
    """The first half of the keys are empty, and the others hold 50,000."""
    rows = frame([(key, key, 50_000) for key in range(KEYS // 2, KEYS)])
    report = summary_report(rows, range(KEYS), 10, mechanism=request.param)
    return report, np.repeat([0, 50_000], KEYS // 2)


def test_the_stated_noise_is_that_of_the_aggregation_service():
    assert summary_report(frame([]), ["a"], 10).noise_std == pytest.approx(9268.19, abs=0.01)


def test_noise_has_the_stated_distribution_whatever_the_total(released):
    report, truth = released
    oracle = stats.dlaplace(10 / 65_536) if report.mechanism == "laplace" else stats.norm(0, report.noise_std)
    edges = oracle.ppf(np.arange(1, 40) / 40)
    chances = np.diff(oracle.cdf(edges), prepend=0, append=1)
    for errors in np.split(report.to_frame().metric.to_numpy() - truth, 2):
        assert errors.std() == pytest.approx(report.noise_std, rel=0.06)
        observed = np.bincount(np.searchsorted(edges, errors), minlength=40)
        assert stats.chisquare(observed, chances * len(errors)).pvalue > RARE
        assert abs(np.corrcoef(errors[1:], errors[:-1])[0, 1]) < 0.055


def test_intervals_cover_95_percent(released):
    report, truth = released
    table = report.to_frame()
    covered = int(((table.low <= truth) & (truth <= table.high)).sum())
    assert stats.binomtest(covered, KEYS, 0.95).pvalue > RARE


def test_equal_keys_are_called_different_5_percent_of_the_time(released):
    report, _ = released
    comparisons = [report.compare(key, key + 1) for key in range(0, KEYS, 2)]
    assert all(each.distinguishable == (each.p_value <= 0.05) for each in comparisons)
    assert stats.binomtest(sum(each.distinguishable for each in comparisons), KEYS // 2, 0.05).pvalue > RARE


def test_15_against_16_conversions_needs_scaling_to_show():
    rows = frame([(f"{key} {unit}", key, 1) for key in range(2000) for unit in range(15 + key % 2)])

    def comparisons(**options):
        report = summary_report(rows, range(2000), 10, **options)
        return [str(report.compare(key, key + 1)) for key in range(0, 2000, 2)]

    assert sum("not distinguishable" in text for text in comparisons()) > 905
    # At scale 0.1, two noises differ by over x scales with chance e^-x·(2 + x)/4. The gap is 10, the limit 4.11.
    missed = sum("not distinguishable" in text for text in comparisons(scale=65_536))
    assert stats.binomtest(missed, 1000, np.exp(-5.89) * 7.89 / 4).pvalue > RARE


@pytest.mark.parametrize("scale", [0.3, 2.0, 49.0, 80.0])
@pytest.mark.parametrize(("kind", "log_weight"), [(DiscreteLaplace, np.abs), (DiscreteGaussian, lambda x: x**2 / 2)])
def test_spread_and_tails_match_a_sum_over_the_support(kind, log_weight, scale):
    support = np.arange(-3000, 3001)
    chances = np.exp(-log_weight(support / scale))
    chances /= chances.sum()
    differences = np.convolve(chances, chances, "same")
    distribution = kind(scale)
    assert distribution.std == pytest.approx(math.sqrt(chances @ support**2))
    assert kind.with_std(distribution.std).scale == pytest.approx(scale, rel=1e-5)
    for beyond in (0, 1, round(2 * scale)):
        assert distribution.tail(beyond) == pytest.approx(chances[abs(support) > beyond].sum(), abs=1e-5)
        assert distribution.difference_tail(beyond) == pytest.approx(differences[abs(support) > beyond].sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("epsilon", "delta", "sensitivity"), [(0.5, 1e-6, 1), (3, 1e-9, 4), (10, 1e-5, 100), (300, 1e-6, 400)]
)
def test_gaussian_noise_meets_its_delta_and_is_not_far_too_much(epsilon, delta, sensitivity):
    def exact_delta(sigma):
        chances = np.exp(-0.5 * (np.arange(-5000, 5001) / sigma) ** 2)
        chances /= chances.sum()
        return np.maximum(0, chances - math.exp(epsilon) * np.roll(chances, sensitivity)).sum()

    sigma = DiscreteNoise.checked("gaussian", epsilon, delta, sensitivity).distribution.scale
    assert exact_delta(sigma) <= delta < exact_delta(0.85 * sigma)


@pytest.mark.parametrize("mechanism", ["laplace", "gaussian"])
def test_noise_falls_over_the_whole_range_of_epsilon(mechanism):
    stds = [
        summary_report(frame([]), ["a"], 10.0**power, mechanism=mechanism).noise_std for power in (-6, 0, 3, 5, 300)
    ]
    assert stds == sorted(set(stds), reverse=True)
    assert stds[-1] == 0
