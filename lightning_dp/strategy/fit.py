"""One call of `Trainer.fit`: the private step, under a plan that is already made."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_dp._compat import lightning_internals
from lightning_dp.accounting.bands import band_weights
from lightning_dp.accounting.journal import Journal
from lightning_dp.callbacks import InitialClipNorm
from lightning_dp.core import BandedNoise, Noise, QuantileSearch, Sampler, check_kernels, release_step
from lightning_dp.core.release import Processes
from lightning_dp.data.fingerprint import StableOrder
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.engine import ClippedSum
from lightning_dp.engine.norm_survey import NormSurvey
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.runner import StepRunner
from lightning_dp.provenance import Trail
from lightning_dp.strategy.clip_norms import ClipNorms
from lightning_dp.strategy.dataset_budget import DatasetBudget
from lightning_dp.strategy.parameter_groups import Unfreezing, optimized
from lightning_dp.strategy.refusals import refuse_parameters
from lightning_dp.strategy.repeated_releases import RepeatedReleases
from lightning_dp.strategy.selection import is_chosen_stop
from lightning_dp.strategy.settings import Record, Settings
from lightning_dp.strategy.signals import DeferredSignals


class PrivateFit:
    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        record: Record,
        journal: Journal,
        processes: Processes,
        training_step: Callable[..., Any],
        survey_sigma: float | None,
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._settings, self._record, self._processes = settings, record, processes
        self.ledger, self.journal, self._survey_sigma = record.ledger, journal, survey_sigma
        assert self.ledger.plan is not None
        self.plan = self.ledger.plan
        rank_zero_info(self.plan.describe())
        self._random, self._sampling = (
            settings.random(use, self.ledger.steps, trainer.global_rank) for use in ("noise", "sampling")
        )
        self._noise = Noise(self._random)
        self._noise_stds: Tensor | None = None
        self._sampler: Sampler | None = None
        self._order = StableOrder(trainer) if self.plan.bands > 1 else None
        self.repeated = RepeatedReleases(self.ledger, self._random, processes)
        self._dataset_budget = DatasetBudget(trainer, record)

        self._unfreezing = Unfreezing(trainer, self.plan.budget.phases if self.plan.budget else ())
        self.clip_norms = ClipNorms(trainer, settings.max_grad_norm, record)
        #: The noised fractions of unclipped examples, since the list was last emptied.
        self.unclipped_fractions: list[Tensor] = []

        self.runner = StepRunner(trainer, training_step, settings.log_raw_metrics, self._sampling)
        self._total: ClippedSum | None = None
        self._holds_raw_sum = False
        self._outputs: dict[str, Any] = {}
        self._expected_checkpoint: Any = None
        self.signals, self.trail = DeferredSignals(trainer), Trail(self._module)
        self.trail.begin(self.ledger)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.trail.end, self.ledger)
        self._cleanup.enter_context(self.signals.during_fit())
        self._cleanup.enter_context(self.runner.withholding.during_fit())

    @property
    def is_over(self) -> bool:
        return self.plan.last_step is not None and self.ledger.steps >= self.plan.last_step

    def halt(self) -> None:
        rank_zero_info(f"Training halts after step {self.ledger.steps:,}: one more is not within the privacy plan.")
        lightning_internals.stop_regardless_of_minimums(self._trainer, until=self._cleanup)

    def sum_gradients(self, loader: PoissonLoader, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Draw a logical batch and take its clipped sum. Returns what callbacks get as `outputs`.

        Of the batches that Lightning accumulates, the first does this, so that hooks always follow a `training_step`.
        """
        if self._holds_raw_sum:
            return self._outputs
        self._refuse_if_unplanned(loader)
        self._unfreezing.enter(self.plan.schedule.phase(self.ledger.steps))
        self.runner.step.arguments = arguments
        settings, trainable = self._settings, self._trainable()
        own_limit = loader.rows_in_a_batch if loader.exceeds_own_batches else None
        physical_size = settings.max_physical_batch_size or own_limit
        if self._sampler is None:
            self._prepare(loader, trainable, physical_size or loader.rows_in_a_batch)
            self._sampler = Sampler(loader.shard_size, self.plan.sample_rate, self._sampling, self.plan.bands)
        batches = loader.draw(self._sampler, self.ledger.steps, physical_size, settings.log_raw_metrics)
        self._outputs = self.runner.train(batches, self._empty_total(trainable), loader)
        self._holds_raw_sum = True
        return self._outputs

    def release(self) -> None:
        """Add the noise, and only then let `.grad` point at the sum."""
        assert self._total is not None
        assert self._holds_raw_sum
        self._dataset_budget.before_step(self.journal)
        self._look_for_checkpoint()
        self._holds_raw_sum = False
        norms = self.clip_norms
        count_share = norms.tracking.budget_share if norms.tracking else 0.0
        self._noise_stds, unclipped = release_step(
            self._total, self.ledger, self.journal, norms.shares, count_share, self._noise, self._processes
        )
        for parameter, gradient in self._total.totals.items():
            parameter.grad = gradient.detach().to(parameter.dtype)
        if unclipped is not None:
            norms.follow(unclipped)
            self.unclipped_fractions.append(unclipped.mean())
        if observe_noise := getattr(self._trainer.optimizers[0], "observe_noise", None):
            observe_noise(self.gradient_noise())

    def gradient_noise(self) -> dict[Tensor, Tensor]:
        if self._total is None or self._noise_stds is None:
            return {}
        stds = self._noise_stds.unbind()
        return {parameter: stds[group] for parameter, group in self._total.group_of.items()}

    def update_record(self) -> None:
        self._note_stop()
        self.clip_norms.remember()
        self.trail.note(self.ledger)
        self._dataset_budget.note_resumable()

    def expect_checkpoint(self, location: Any) -> None:
        """A plugin may write it later, in a thread, or fail to. Until it is there, a restart can only start again."""
        self._expected_checkpoint = location
        self._look_for_checkpoint()

    def close(self) -> None:
        self._note_stop()
        try:
            self._cleanup.close()
        finally:
            self.journal.close(has_ended=not (self._trainer.interrupted or self._trainer.received_sigterm))
        self.update_record()
        self._total, self._noise = None, Noise(self._random)

    def _note_stop(self) -> None:
        if not self.is_over and is_chosen_stop(self._trainer):
            self.ledger.is_chosen = True

    def _look_for_checkpoint(self) -> None:
        location = self._expected_checkpoint
        if location and (self.journal.stage == "saved" or get_filesystem(location).exists(str(location))):
            self._expected_checkpoint = None
            self.journal.write("saved")

    def _trainable(self) -> list[Tensor]:
        """Whatever is trainable now, which may change during a run. Clears all gradients."""
        parameters = dict.fromkeys((*self._module.parameters(), *optimized(self._trainer)))
        for parameter in parameters:
            parameter.grad = None
        return [parameter for parameter in parameters if parameter.requires_grad]

    def _empty_total(self, trainable: list[Tensor]) -> ClippedSum:
        if self._total is None or list(map(id, trainable)) != list(map(id, self._total.parameters)):
            refuse_parameters(self._module, trainable)
            self._total, self._noise_stds = self.clip_norms.regroup(trainable), None
            if self.plan.bands > 1:
                self._noise = BandedNoise(self._random, band_weights(self.plan.bands, self.plan.horizon))
        self._total.restart(self.clip_norms.values)
        return self._total

    def _prepare(self, loader: PoissonLoader, trainable: list[Tensor], physical_size: int) -> None:
        """What comes before the first step of a fit."""
        refuse_parameters(self._module, trainable)
        check_kernels(trainable)
        self.runner.check(loader.population, trainable, physical_size)
        if self._survey_sigma is not None and (initial := InitialClipNorm.of(self._trainer)):
            self._estimate_clip_norms(initial.search, self._survey_sigma, loader, trainable, physical_size)
        if self._settings.compile:
            self.runner.compile()

    def _estimate_clip_norms(
        self, search: QuantileSearch, sigma: float, loader: PoissonLoader, trainable: list[Tensor], physical_size: int
    ) -> None:
        survey = NormSurvey(trainable, list(self._empty_total(trainable).group_of.values()))
        search.refuse_if_swamped(sigma, self.plan.units, len(survey.bound))
        rate = search.sample_rate(sigma, self.plan.units, len(survey.bound))
        batches = loader.draw(Sampler(loader.shard_size, rate, self._sampling), 0, physical_size, with_plain=False)
        self.runner.survey(batches, survey)
        self._dataset_budget.before_step(self.journal)
        expected_size = rate * self.plan.units
        self.clip_norms.start_from(search.release(survey.norms(), expected_size, sigma, self._random, self._processes))

    def _refuse_if_unplanned(self, loader: PoissonLoader) -> None:
        planned = (self.plan.units, self._record.process_batch_size)
        now = (loader.population.size, loader.population.batch_size * self._trainer.accumulate_grad_batches)
        if now != planned or loader.population.unit != self.plan.unit:
            raise PrivacyError(
                f"The run was planned for {planned[0]:,} examples in batches of {planned[1]:,}, and the train loader "
                f"now gives {now[0]:,} in batches of {now[1]:,}. Keep the dataset size, `batch_size` and "
                "`accumulate_grad_batches` the same throughout; `max_physical_batch_size` sets the memory use."
            )
        if self._order:
            self._order.refuse_if_changed(loader.population)
