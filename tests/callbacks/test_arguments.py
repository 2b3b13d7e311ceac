import math

import pytest

from lightning_dp import AdaptiveClipping, NoiseDecay, PerSampleGradients, PrivacyBudget, PrivacyError
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Validated, loader

VALID = {AdaptiveClipping: {}, NoiseDecay: {"gamma": 0.9}, PerSampleGradients: {}, PrivacyBudget: {"epsilon": 3.0}}


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (AdaptiveClipping, "quantile", [0, 1, 90, None]),
        (AdaptiveClipping, "learning_rate", [0, math.inf]),
        (AdaptiveClipping, "budget_share", [0, 1, "5%"]),
        (NoiseDecay, "gamma", [0, 1.1, math.nan, None]),
        (NoiseDecay, "final_ratio", [0.5]),
        (NoiseDecay, "interval", ["batch"]),
        (NoiseDecay, "warmup_epochs", [-1, 0.5]),
        (PerSampleGradients, "mode", ["ghost"]),
        (PrivacyBudget, "epsilon", [0, -1, math.inf, "3"]),
        (PrivacyBudget, "delta", [0, 1, "1e-5"]),
        (PrivacyBudget, "reserve", [-0.1, 1]),
    ],
)
def test_a_nonsense_argument_is_named(kind, name, values):
    for value in values:
        with pytest.raises(PrivacyError, match=f"`{name}`"):
            kind(**VALID[kind] | {name: value})


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(PrivacyError, match="Did you mean `epsilon`"):
        PrivacyBudget(target_epsilon=3.0)


@pytest.mark.parametrize("kind", VALID)
def test_a_privacy_callback_needs_a_private_strategy(kind):
    with pytest.raises(PrivacyError, match=r"would not be private.*DPStrategy\(\)"):
        quiet_trainer("auto", [kind(**VALID[kind])]).fit(Validated(), loader())


@pytest.mark.parametrize("kind", VALID)
def test_two_of_a_kind_are_refused(kind):
    with pytest.raises(PrivacyError, match="Keep one"):
        quiet_trainer(callbacks=[kind(**VALID[kind]) for _ in range(2)]).fit(Validated(), loader())
