from collections import Counter

from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld

from lightning_dp.accounting import Ledger

SETTINGS = {
    "units": 1000,
    "unit": "row",
    "batch_size": 50,
    "steps_per_epoch": 20,
    "steps": 100,
    "noise_multiplier": None,
    "decay": None,
    "budget": None,
    "accountant": "pld",
}


def planned(ledger=None, **changes):
    ledger = Ledger() if ledger is None else ledger
    ledger.plan_training(**SETTINGS | changes)
    return ledger


def train(ledger, steps=None):
    """Book `steps` steps, or all that the plan allows, and return the σ of each."""
    return [ledger.book_step() for _ in range(ledger.plan.last_step - ledger.steps if steps is None else steps)]


def trained(ledger=None, **changes):
    ledger = planned(ledger, **changes)
    train(ledger)
    return ledger


def book_mean(ledger, share, budget, accountant="pld"):
    terms = {"units": SETTINGS["units"], "budget": budget, "accountant": accountant}
    sigma = ledger.mean_noise_multiplier(share=share, noise_multiplier=None, **terms)
    ledger.book_mean(sigma, **terms)
    return sigma


def reloaded(ledger):
    return Ledger.from_dict(ledger.to_dict())


def composed(releases, delta=1e-5):
    """The oracle: dp-accounting's own accountant, on a (σ, sample rate) for each release."""
    accountant = pld.PLDAccountant(value_discretization_interval=1e-3)
    for (sigma, rate), times in Counter(releases).items():
        accountant.compose(PoissonSampledDpEvent(rate, GaussianDpEvent(sigma)), times)
    return accountant.get_epsilon(delta)
