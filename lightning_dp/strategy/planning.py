"""Turns the Trainer's limits, its callbacks and the loader into the ledger's plan."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_dp.accounting import Ledger
from lightning_dp.callbacks import NoiseDecay, PrivacyBudget
from lightning_dp.strategy import lightning_internals
from lightning_dp.strategy.loader import PoissonLoader
from lightning_dp.strategy.settings import Settings


def plan_fit(ledger: Ledger, trainer: Trainer, settings: Settings, loader: PoissonLoader) -> None:
    budget, decay = PrivacyBudget.of(trainer), NoiseDecay.of(trainer)
    ledger.plan_training(
        units=loader.population.size,
        unit=loader.population.unit,
        batch_size=loader.logical_batch_size,
        steps_per_epoch=lightning_internals.steps_per_epoch(trainer),
        steps=lightning_internals.steps_left(trainer),
        noise_multiplier=settings.noise_multiplier,
        decay=decay.decay if decay else None,
        budget=budget.budget if budget else None,
        accountant=settings.accountant,
    )
    ledger.caveats |= {"raw_metrics"} if settings.log_raw_metrics else set()
    ledger.caveats |= {"unsafe_seed"} if settings.unsafe_seed is not None else set()


def book_mean(ledger: Ledger, trainer: Trainer, settings: Settings, share: float, units: int) -> float:
    budget = callback.budget if (callback := PrivacyBudget.of(trainer)) else None
    terms: dict[str, Any] = {"units": units, "budget": budget, "accountant": settings.accountant}
    sigma = ledger.mean_noise_multiplier(share=share, noise_multiplier=settings.noise_multiplier, **terms)
    ledger.book_mean(sigma, **terms)
    ledger.caveats |= {"unsafe_seed"} if settings.unsafe_seed is not None else set()
    return sigma
