"""Turns the Trainer's limits, its callbacks and the loader into the ledger's plan."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_dp._compat import lightning_internals
from lightning_dp.accounting import Budget, Ledger
from lightning_dp.accounting.earlier_runs import left_of
from lightning_dp.accounting.planning import MOST_BANDS
from lightning_dp.callbacks import NoiseDecay, PrivacyBudget
from lightning_dp.callbacks.base import RepeatedRelease
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.strategy.settings import Settings

# The most numbers of noise history that `bands="auto"` keeps: 2 GiB in float32.
_MOST_HISTORY = 2**29


def plan_fit(ledger: Ledger, trainer: Trainer, settings: Settings, loader: PoissonLoader) -> None:
    decay = NoiseDecay.of(trainer)
    weights = sum(parameter.numel() for parameter in trainer.lightning_module.parameters() if parameter.requires_grad)
    ledger.plan_training(
        units=loader.population.size,
        unit=loader.population.unit,
        batch_size=loader.logical_batch_size,
        steps_per_epoch=lightning_internals.steps_per_epoch(trainer),
        steps=lightning_internals.steps_left(trainer),
        noise_multiplier=settings.noise_multiplier,
        decay=decay.decay if decay else None,
        budget=budget_left(ledger, trainer),
        accountant=settings.accountant,
        bands=settings.bands,
        most_bands=min(MOST_BANDS, _MOST_HISTORY // max(1, weights)),
        requests=[c.request for c in lightning_internals.callbacks(trainer) if isinstance(c, RepeatedRelease)],
    )
    ledger.caveats |= {"raw_metrics"} if settings.log_raw_metrics else set()
    ledger.caveats |= {"unsafe_seed"} if settings.unsafe_seed is not None else set()


def book_mean(ledger: Ledger, trainer: Trainer, settings: Settings, share: float, units: int, purpose: str) -> float:
    budget = budget_left(ledger, trainer)
    terms: dict[str, Any] = {"units": units, "budget": budget, "accountant": settings.accountant}
    sigma = ledger.mean_noise_multiplier(share=share, noise_multiplier=settings.noise_multiplier, **terms)
    ledger.book_mean(sigma, purpose=purpose, **terms)
    ledger.caveats |= {"unsafe_seed"} if settings.unsafe_seed is not None else set()
    return sigma


def budget_left(ledger: Ledger, trainer: Trainer) -> Budget | None:
    """What earlier runs of the weights have left of the Trainer's budget."""
    callback = PrivacyBudget.of(trainer)
    return left_of(callback.budget, ledger.earlier_runs) if callback else None
