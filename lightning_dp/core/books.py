"""Books a run's releases. The journal and the dataset's ledger hear of each before its receipt is handed out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lightning_dp.accounting import Budget, Decay, Ledger, Receipt
from lightning_dp.accounting.budget import delta_for
from lightning_dp.accounting.earlier_runs import left_of
from lightning_dp.accounting.journal import Journal, Stage
from lightning_dp.accounting.own_accountant import accountant_name
from lightning_dp.accounting.planning import MOST_BANDS
from lightning_dp.accounting.side_releases import CLIP_NORM, MEAN
from lightning_dp.core import recovery
from lightning_dp.core.dataset_budget import DatasetBudget
from lightning_dp.core.policy import Policy
from lightning_dp.core.processes import Processes
from lightning_dp.core.randomness import SecretRandom
from lightning_dp.core.record import RunRecord

# The most numbers of noise history that `bands="auto"` keeps: 2 GiB in float32.
_MOST_HISTORY = 2**29


class Books:
    """A run's ledger, with the files that keep it through a crash. The first process writes them for all.

    Args:
        record: What the run has spent so far. It is kept up to date.
        policy: What it is asked to do.
        processes: Those that train together.
        folders: Where its journal must be kept.
        description: What the dataset's ledger calls it.
    """

    #: Open from `plan` on.
    journal: Journal

    def __init__(
        self, record: RunRecord, policy: Policy, processes: Processes, folders: Sequence[Path], description: str
    ) -> None:
        self.record, self.policy, self.processes, self._own_folders = record, policy, processes, folders
        self.dataset_budget = DatasetBudget(record, policy.dataset_ledger, processes, description)
        #: Pays for the estimate of the first clip norm, if that is still to be made.
        self.clip_norm_receipt: Receipt | None = None

    @property
    def ledger(self) -> Ledger:
        return self.record.ledger

    def random(self, purpose: str) -> SecretRandom:
        return self.policy.settings.random(purpose, self.ledger.steps, self.processes.global_rank)

    def catch_up(self, mean_units: int | None = None) -> None:
        """Learn from the journals what a crash has left out of the record. Call it before anything is booked."""
        record = self.record
        recovery.catch_up(record, self._folders)
        if mean_units is not None:
            recovery.adopt_means(record.ledger, self._folders, mean_units)
        record.ledger, record.means = self.processes.broadcast((record.ledger, record.means))

    def book_mean(self, share: float, units: int, purpose: str = MEAN) -> Receipt:
        """One Gaussian release on all the units, before training is planned."""
        self.dataset_budget.continue_failed_start()
        if budget := self._budget:  # Otherwise the mean could be paid for, and training then refused.
            self.dataset_budget.reserve(budget.spendable, delta_for(units, budget))
        receipt = self._book_share(share, units, purpose)
        self.write_down()
        self.dataset_budget.charge_once(next_steps=0)
        return receipt

    def plan(self, model: nn.Module, **sizes: Any) -> None:
        """Plan a fit, and open its journal. `sizes` are as for `Ledger.plan_training`."""
        weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.catch_up()
        is_new, search = not self.ledger.steps, self.policy.initial_clip_norm
        if search and not self.record.clip_norms:
            self.clip_norm_receipt = self._book_share(search.budget_share, sizes["units"], CLIP_NORM)
        self._plan_training(weights, sizes)
        is_calibrated = self.policy.settings.noise_multiplier is None
        if is_new and recovery.adopt_killed_start(self.ledger, self._folders, is_calibrated):
            self._plan_training(weights, sizes)
        elif is_new:
            recovery.warn_of_killed_runs(self.ledger, self._folders)
        ledger = self.record.ledger = self.processes.broadcast(self.ledger)
        if ledger.plan and ledger.plan.last_step != ledger.steps:
            self.dataset_budget.reserve(ledger.planned_epsilon(), ledger.delta)
        self.journal = self._open_journal(is_new)

    def book_step(self) -> Receipt:
        self.dataset_budget.before_step(self.journal)
        receipt = self.ledger.book_step()
        self.journal.write()
        return receipt

    def known_releases(self) -> list[list[float]] | None:
        """All the preprocessing that these weights have paid for, or None if earlier runs may have made more."""
        return None if self.ledger.earlier_runs or self.policy.settings.new_people else [*self.record.means.values()]

    def write_down(self) -> None:
        """Put the record in the journal, or refuse to go on. For releases that come before the plan."""
        self._open_journal(is_new=False).close()

    @property
    def _budget(self) -> Budget | None:
        """What earlier runs of the weights have left."""
        return self.policy.budget and left_of(self.policy.budget, self.ledger.earlier_runs)

    @property
    def _folders(self) -> list[Path]:
        """The fit's own, and any earlier ones that are still there."""
        earlier = [folder for folder in map(Path, self.record.journal_folders) if folder.is_dir()]
        return list(dict.fromkeys([*self._own_folders, *earlier])) if self.processes.global_rank == 0 else []

    def _open_journal(self, is_new: bool) -> Journal:
        stage: Stage = "fresh" if is_new or not self.ledger.steps else "saved"
        return recovery.open_journal(self.record, stage, self._folders, self._own_folders)

    def _book_share(self, share: float, units: int, purpose: str) -> Receipt:
        settings = self.policy.settings
        terms: dict[str, Any] = {"units": units, "budget": self._budget, "accountant": settings.accountant}
        sigma = self.ledger.mean_noise_multiplier(share=share, noise_multiplier=settings.noise_multiplier, **terms)
        receipt = self.ledger.book_mean(sigma, purpose=purpose, **terms)
        self.ledger.caveats |= {"unsafe_seed"} if settings.unsafe_seed is not None else set()
        return receipt

    def _plan_training(self, weights: int, sizes: dict[str, Any]) -> None:
        settings, schedule = self.policy.settings, self.policy.schedule
        self.ledger.plan_training(
            **sizes,
            noise_multiplier=settings.noise_multiplier,
            decay=schedule if isinstance(schedule, Decay) else None,
            schedule=None if isinstance(schedule, Decay) else schedule,
            budget=self._budget,
            accountant=accountant_name(settings.accountant),
            bands=settings.bands,
            most_bands=min(MOST_BANDS, _MOST_HISTORY // max(1, weights)),
            requests=self.policy.requests,
        )
        self.ledger.caveats |= {"raw_metrics"} if settings.log_raw_metrics else set()
        self.ledger.caveats |= {"unsafe_seed"} if settings.unsafe_seed is not None else set()
