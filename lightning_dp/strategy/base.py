"""Joins private training to Lightning's loop, whatever the devices."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_dp import provenance
from lightning_dp._compat import lightning_internals
from lightning_dp.accounting import Ledger, PrivacyReport
from lightning_dp.accounting.checkpoint import local_path
from lightning_dp.accounting.journal import Journal, Stage
from lightning_dp.accounting.side_releases import CLIP_NORM
from lightning_dp.callbacks import InitialClipNorm, PerSampleGradients
from lightning_dp.callbacks.base import Private
from lightning_dp.data.loader import PoissonLoader, Ticket
from lightning_dp.errors import PrivacyError
from lightning_dp.files import replacing
from lightning_dp.guards.logs.hyperparameters import Hyperparameters
from lightning_dp.guards.logs.stand_in import StandIn
from lightning_dp.guards.logs.validation import ValidationGuard
from lightning_dp.strategy import recovery
from lightning_dp.strategy.copies import Copies
from lightning_dp.strategy.dataset_budget import DatasetBudget, cancel_reservation
from lightning_dp.strategy.fit import PrivateFit
from lightning_dp.strategy.planning import book_mean, plan_fit
from lightning_dp.strategy.progress import PrivacyProgress
from lightning_dp.strategy.refusals import refuse_model_settings, refuse_pairings, refuse_trainer_settings
from lightning_dp.strategy.selection import is_chosen_checkpoint
from lightning_dp.strategy.settings import Record, Settings

_ONE_LOADER = (
    "Private training needs exactly one train DataLoader, given by itself, since ε follows from one sample rate. "
    "Join several datasets with `ConcatDataset`."
)


def is_private(trainer: Trainer) -> bool:
    """Whether the Trainer has a private strategy, for code that also runs as a baseline without one."""
    return isinstance(trainer.strategy, PrivateStrategy)


class PrivateStrategy(Private, Strategy):
    world_size: int

    def __init__(self, settings: Settings, **lightning_options: Any) -> None:
        super().__init__(**lightning_options)
        self.settings = settings
        self.record = Record()
        #: Counts calls of `private_mean`, inside and outside the Trainer's hooks.
        self.mean_calls: Counter[bool] = Counter()
        self._earlier_records: dict[str, Record] = {}
        self._copies = Copies()
        self._fit: PrivateFit | None = None
        self._loader: PoissonLoader | None = None
        self._stand_in: StandIn | None = None
        self._has_ticket = False
        self._loaded_from: list[Path] = []
        self._hyperparameters = Hyperparameters()
        self._validation_guard: ValidationGuard | None = None

    def report(self) -> PrivacyReport:
        """What has been spent so far, and what that guarantees."""
        ledger = self.record.ledger
        if ledger.has_released or ledger.plan:
            return ledger.report()
        if self.lightning_module is not None:
            return self._inherit(copy.deepcopy(ledger)).report()
        return (self._copies.only_ledger() or ledger).report()

    def gradient_noise(self) -> dict[Tensor, Tensor]:
        """For each trained parameter, the standard deviation of the noise in an entry of its latest `.grad`."""
        return self._fit.gradient_noise() if self._fit else {}

    def is_due(self, name: str) -> bool:
        """Whether one more release for the `RepeatedRelease` of that name is paid for."""
        return self._fit is not None and self._fit.repeated.is_due(name)

    def release_sum(self, name: str, own_sum: Tensor) -> tuple[Tensor, float]:
        """Make that release: the noised sum over processes, and its noise. A unit may move the sum by 1 at most."""
        if self._fit is None:
            raise PrivacyError(f"`{name}` is paid for by training, so it can be released during `fit` only.")
        return self._fit.repeated.release(name, own_sum)

    @property
    def is_training(self) -> bool:
        return self._fit is not None

    @property
    def keeps_first_axis(self) -> bool:
        """Whether this fit found that the model, given one row, needs a bare `squeeze()` to spare the batch axis."""
        return self._fit is not None and self._fit.runner.step.keeps_first_axis

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _current_fit(self) -> PrivateFit | None:
        return self._fit

    def setup_environment(self) -> None:
        super().setup_environment()  # first, or other processes would wait for one that refuses to join them
        trainer = self._trainer
        self.mean_calls[True] = 0
        self._hyperparameters.filter_logs(trainer.loggers, waits_for_units=trainer.state.fn == TrainerFn.FITTING)
        if trainer.state.fn == TrainerFn.FITTING:
            if not self.record.ledger.has_released:  # a refused fit may have had another model
                self.record.ledger = Ledger(self.record.ledger.run_id)
            refuse_trainer_settings(trainer)
            refuse_pairings(trainer, self.settings)
            callbacks = lightning_internals.callbacks(trainer)
            others = [callback for callback in callbacks if not isinstance(callback, PrivacyProgress)]
            missing = [] if PerSampleGradients.of(trainer) else [PerSampleGradients()]
            # First, so that other callbacks see this epoch's ε.
            callbacks[:] = [PrivacyProgress(self._current_fit), *missing, *others]
        callbacks = lightning_internals.callbacks(trainer)
        callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ValidationGuard)]
        if self.settings.noise_multiplier != 0 and not self.settings.log_raw_metrics:
            self._validation_guard = ValidationGuard(self._users_train_loader)
            callbacks.insert(0, self._validation_guard)

    def _users_train_loader(self) -> Any:
        return None if self._loader is None else self._loader._original

    def process_dataloader(self, dataloader: object) -> object:
        if not lightning_internals.is_processing_train_loader():
            return self._validation_guard.held_out(self._trainer, dataloader) if self._validation_guard else dataloader
        original = lightning_internals.train_loader_before_sampler_injection()
        self._use(PoissonLoader(original, self._trainer.lightning_module, self.record))
        assert self._loader is not None
        self._hyperparameters.set_units(self._loader.population.size)
        return self._loader

    def _use(self, loader: PoissonLoader | None) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader, self._stand_in = loader, None

    def on_train_start(self) -> None:
        trainer = self._trainer
        if trainer.train_dataloader is not self._loader or self._loader is None:
            raise PrivacyError(_ONE_LOADER)
        refuse_model_settings(trainer)
        journal, survey_sigma = self._plan(self._loader)
        try:
            self._fit = PrivateFit(
                trainer, self.settings, self.record, journal, self, super().training_step, survey_sigma
            )
        except BaseException:
            journal.close()
            raise
        if self._fit.is_over and self._fit.plan.halts_early:
            self._fit.halt()

    def _plan(self, loader: PoissonLoader) -> tuple[Journal, float | None]:
        """The first process keeps the journals, and every process goes by its ledger.

        Also returns the σ that was booked for `InitialClipNorm`, if its estimate is still to be made.
        """
        trainer, record = self._trainer, self.record
        self._inherit(record.ledger)
        folders = self._catch_up(trainer)
        is_new, survey_sigma = not record.ledger.steps, None
        if (initial := InitialClipNorm.of(trainer)) and not record.clip_norms:
            share, units = initial.search.budget_share, loader.population.size
            survey_sigma = book_mean(record.ledger, trainer, self.settings, share, units, CLIP_NORM)
        plan_fit(record.ledger, trainer, self.settings, loader)
        if is_new and recovery.adopt_killed_start(record.ledger, folders, self.settings.noise_multiplier is None):
            plan_fit(record.ledger, trainer, self.settings, loader)
        elif is_new:
            recovery.warn_of_killed_runs(record.ledger, folders)
        record.ledger, record.process_batch_size = self.broadcast(record.ledger), loader.process_batch_size
        if record.ledger.plan and record.ledger.plan.last_step != record.ledger.steps:
            DatasetBudget(trainer, record).reserve(record.ledger.planned_epsilon(), record.ledger.delta)
        return self.open_journal(trainer, is_new), survey_sigma

    def _inherit(self, ledger: Ledger) -> Ledger:
        """Add the training that the model has had before."""
        if self.lightning_module is not None and not self.settings.new_people:
            for earlier in provenance.ledgers_of(self.lightning_module):
                ledger.inherit(earlier)
        return ledger

    def _catch_up(self, trainer: Trainer, mean_units: int | None = None) -> list[Path]:
        """Read the journals before anything is booked. Returns the folders that this process keeps them in."""
        record = self.record
        self._copies.add(record)
        record.note_folders(recovery.checkpoint_folders(trainer))
        folders = self._journal_folders(trainer)
        recovery.catch_up(record, folders)
        if mean_units is not None:
            recovery.adopt_means(record.ledger, folders, mean_units)
        record.ledger, record.means = self.broadcast((record.ledger, record.means))
        return folders

    def own_folders(self, trainer: Trainer) -> list[Path]:
        """Where this fit must keep its journal."""
        return recovery.checkpoint_folders(trainer)

    def _journal_folders(self, trainer: Trainer) -> list[Path]:
        """This fit's own, and any earlier ones that are still there."""
        earlier = [folder for folder in map(Path, self.record.journal_folders) if folder.is_dir()]
        return list(dict.fromkeys([*self.own_folders(trainer), *earlier])) if self.is_global_zero else []

    def open_journal(self, trainer: Trainer, is_new: bool = False) -> Journal:
        """Write the record down, or refuse to go on."""
        stage: Stage = "fresh" if is_new or not self.record.ledger.steps else "saved"
        return recovery.open_journal(self.record, stage, self._journal_folders(trainer), self.own_folders(trainer))

    def prepare_for_mean(self, trainer: Trainer, units: int) -> None:
        """Learn all that has been spent, before a release that comes ahead of the plan."""
        self.refuse_lone_release(trainer)
        # A checkpoint is about to replace the weights, and has its own ledger.
        if lightning_internals.is_running(trainer) and not lightning_internals.checkpoint_to_restore(trainer):
            self._inherit(self.record.ledger)
        self._catch_up(trainer, units)

    def add_up(self, values: Tensor) -> None:
        """Over all processes."""

    def refuse_lone_release(self, trainer: Trainer) -> None:
        """Refuse a release at a point where processes cannot share it."""

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if not isinstance(batch, Ticket):
            return super().batch_to_device(batch, device, dataloader_idx)
        if self._stand_in is None:
            assert self._fit is not None
            self._stand_in = self._fit.runner.stand_in(batch.loader.population)
        self._has_ticket = True
        return self._stand_in.batch()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        batch, arguments = args[0], args[1:]
        if self._fit is None or self._loader is None or self._stand_in is None:
            raise PrivacyError(_ONE_LOADER)
        if not self._has_ticket:
            raise PrivacyError(
                "The optimizer evaluates its closure more than once in a step, but a batch can be released only once. "
                "Use an optimizer that takes one gradient for each step, such as SGD or Adam."
            )
        self._has_ticket = False
        self._stand_in.refuse_if_changed(batch)
        return self._fit.sum_gradients(self._loader, arguments)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self._fit is not None
        module: LightningModule = self._trainer.lightning_module
        self.precision_plugin.pre_backward(closure_loss, module)
        if not lightning_internals.accumulates(self._trainer):
            self._fit.release()
        return self.precision_plugin.post_backward(closure_loss, module)

    def teardown(self) -> None:
        fit, self._fit = self._fit, None
        try:
            if fit is not None:
                fit.close()
        finally:
            cancel_reservation(self.record)
            self._hyperparameters.stop_filtering_logs()
            if self._loader is not None:
                self._loader.close()
            super().teardown()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Here and not in a callback, since weights-only checkpoints leave callback state out."""
        path, fit = local_path(filepath), self._fit
        self.record.note_folders([path.parent] if path else [])
        if fit is not None:
            fit.update_record()
            if path and self.is_global_zero:
                fit.journal.keep_in(path.parent)
        ledger = copy.deepcopy(self.record.ledger)
        if fit is None:  # the model may have been only evaluated here
            self._inherit(ledger)
        ledger.is_chosen |= is_chosen_checkpoint(self._trainer, filepath)
        replace(self.record, ledger=ledger).save_into(checkpoint)
        self._hyperparameters.filter_checkpoint(checkpoint)
        if path and self.is_global_zero and type(self.checkpoint_io) is TorchCheckpointIO:
            with replacing(path) as partial:  # Lightning's own move is a copy between file systems
                super().save_checkpoint(checkpoint, partial, storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        if fit is not None and self.is_global_zero and not recovery.awaits_last_checkpoint(self._trainer):
            fit.expect_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path = local_path(checkpoint_path)
        self._loaded_from = [path.parent] if path else []
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.restore_record(checkpoint)
        super().load_model_state_dict(checkpoint, strict)

    def restore_record(self, checkpoint: Mapping[str, Any]) -> None:
        stored = Record.load_from(checkpoint)
        if stored is None:
            return
        if self.record.ledger.steps and stored.ledger.steps and stored.ledger.run_id != self.record.ledger.run_id:
            # The ledger describes the weights. Ours is put aside, in case its weights come back.
            self._earlier_records[self.record.ledger.run_id] = self.record
            self.record = self._earlier_records.pop(stored.ledger.run_id, Record())
        self.record.absorb(stored)
        self.record.note_folders(self._loaded_from)
