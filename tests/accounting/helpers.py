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
