import math
from pathlib import Path

import pandas as pd
import pytest

from lightning_dp import PrivacyError, plan_summary, summary_report
from tests.summaries.exact import frame


def test_a_plan_matches_the_continuous_laplace_distribution():
    plan = plan_summary({"north": 1000}, 10, scale=64)
    spread = 65_536 / 10 / 64
    (north,) = plan.buckets
    assert plan.smallest_total == pytest.approx(math.sqrt(2) * spread / 0.05)
    assert north.epsilon_needed == pytest.approx(math.sqrt(2) * 65_536 / (64 * 1000 * 0.05))
    assert north.mean_error == pytest.approx(spread / 1000, rel=0.06)
    assert north.error_95 == pytest.approx(spread * math.log(20) / 1000, rel=0.09)


@pytest.mark.parametrize("mechanism", ["laplace", "gaussian"])
@pytest.mark.parametrize(("expected", "budget"), [([4e6, 2e5], 65_536), (5, 1)])
def test_a_report_at_the_epsilon_needed_just_meets_the_target(expected, budget, mechanism):
    plan = plan_summary(expected, relative_noise=0.1, budget=budget, mechanism=mechanism)
    report = summary_report(frame([]), ["a"], plan.epsilon_needed, budget=budget, mechanism=mechanism)
    assert report.noise_std / plan.buckets[-1].expected == pytest.approx(0.1, rel=1e-4)


def test_the_chart_keeps_a_key_as_text():
    plan_summary(pd.DataFrame({"key": ["$\\x$ <b>"], "expected": [500]}), 1).save_chart("plan.svg")
    assert "<b>" not in Path("plan.svg").read_text()
    assert "Expected totals" in Path("plan.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "needs `epsilon`"), (([5, 0],), "row 2: `expected` must be above 0"), ((frame([]),), "key, expected")],
)
def test_an_impossible_plan_is_refused(arguments, message):
    with pytest.raises(PrivacyError, match=message):
        plan_summary(*arguments)
