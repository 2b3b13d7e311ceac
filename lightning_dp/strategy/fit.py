"""One call of `Trainer.fit`: the private step, under a plan that is already made."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_dp.accounting.journal import Journal
from lightning_dp.callbacks import AdaptiveClipping, PerSampleGradients
from lightning_dp.errors import PrivacyError
from lightning_dp.gradients import ClippedSum
from lightning_dp.gradients.batch_norm import naming_batch_norm
from lightning_dp.gradients.engine import Group
from lightning_dp.gradients.seeding import seeded
from lightning_dp.gradients.withheld import placeholder
from lightning_dp.mechanism import release_step
from lightning_dp.mechanism.release import Processes
from lightning_dp.strategy import lightning_internals
from lightning_dp.strategy.collectives import refusing_collectives
from lightning_dp.strategy.loader import PoissonLoader
from lightning_dp.strategy.population import Population
from lightning_dp.strategy.raw_metrics import run_with_logs
from lightning_dp.strategy.refusals import refuse_parameters
from lightning_dp.strategy.rehearsal import rehearse
from lightning_dp.strategy.settings import Record, Settings
from lightning_dp.strategy.stand_in import StandIn
from lightning_dp.strategy.step_inputs import WatchedInputs
from lightning_dp.strategy.user_step import UserStep
from lightning_dp.strategy.withholding import Withholding


class PrivateFit:
    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        record: Record,
        journal: Journal,
        processes: Processes,
        training_step: Callable[..., Any],
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._settings, self._record, self._processes = settings, record, processes
        self.ledger, self.journal = record.ledger, journal
        assert self.ledger.plan is not None
        self.plan = self.ledger.plan
        rank_zero_info(self.plan.describe())
        self._noise, self._sampling = (
            settings.random(use, self.ledger.steps, trainer.global_rank) for use in ("noise", "sampling")
        )

        self._tracking = clipping.tracking if (clipping := AdaptiveClipping.of(trainer)) else None
        first_clip_norm = (self._tracking and record.clip_norm) or float(settings.max_grad_norm)
        exact = torch.float32 if self._module.device.type == "mps" else torch.float64
        self.clip_norm = torch.tensor(first_clip_norm, dtype=exact, device=self._module.device)
        #: The noised fractions of unclipped examples, since the list was last emptied.
        self.unclipped_fractions: list[Tensor] = []

        self._step = UserStep(trainer, training_step)
        self._engine = (PerSampleGradients.of(trainer) or PerSampleGradients()).engine(self._module, self._step)
        self._withholding = Withholding(trainer, settings.log_raw_metrics)
        self._total: ClippedSum | None = None
        self._holds_raw_sum = False
        self._outputs: dict[str, Any] = {}
        self._withheld_outputs: dict[str, Any] = {"loss": placeholder(device=self._module.device)}
        self._reported_slow_spots: set[str] = set()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self._withholding.during_fit())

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
        self._step.arguments = arguments
        settings, trainable = self._settings, self._trainable()
        own_limit = loader.rows_in_a_batch if loader.exceeds_own_batches else None
        physical_size = settings.max_physical_batch_size or own_limit
        plain_batches = []

        def examples() -> Iterator[Group]:
            for batch in loader.draw(self.plan.sample_rate, self._sampling, physical_size, settings.log_raw_metrics):
                plain_batches.extend([] if batch.plain is None else [(batch.plain, batch.size)])
                yield from map(self._step.ready, batch.groups)

        # Under a known seed, one example's presence would shift the others' dropout and augmentation in a known way.
        with seeded(self._sampling.seed(), self._module.device):
            with self._withholding.during_step(), naming_batch_norm(self._module), refusing_collectives():
                if self._total is None:
                    self._rehearse(trainable, loader.population, physical_size or loader.rows_in_a_batch)
                total = self._empty_total(trainable)
                self._engine.accumulate(examples(), total, keep_state=not settings.log_raw_metrics)
            if settings.log_raw_metrics and not plain_batches and self._processes.world_size > 1:
                # The other processes wait for this one in every synchronised `self.log`.
                plain_batches.append((loader.any_row(self._sampling), 1))
            outputs = run_with_logs(self._module, self._step, plain_batches) if plain_batches else None
        self._withholding.announce(self._engine.guard.withheld_names)
        self._report_slow_spots()
        self._holds_raw_sum = True
        self._outputs = outputs or self._withheld_outputs
        return self._outputs

    def release(self) -> None:
        """Add the noise, and only then let `.grad` point at the sum."""
        assert self._total is not None
        assert self._holds_raw_sum
        self._holds_raw_sum = False
        share = self._tracking.budget_share if self._tracking else 0.0
        unclipped = release_step(self._total, self.ledger, self.journal, share, self._noise, self._processes)
        for parameter, gradient in self._total.totals.items():
            parameter.grad = gradient.detach().to(parameter.dtype)
        if self._tracking and unclipped is not None:
            self.clip_norm = self._tracking.next_clip_norm(self.clip_norm, unclipped)
            self.unclipped_fractions.append(unclipped)

    def update_record(self) -> None:
        if self._tracking:
            self._record.clip_norm = float(self.clip_norm)

    def close(self) -> None:
        self._cleanup.close()
        # Another process's death reaches this one as an ordinary error.
        may_have_lost_peer = self._trainer.interrupted and self._processes.world_size > 1
        self.journal.close(was_killed=self._trainer.received_sigterm or may_have_lost_peer)
        self.update_record()
        self._total = None

    def _trainable(self) -> list[Tensor]:
        """Whatever is trainable now, which may change during a run. Clears all gradients."""
        in_optimizer = (p for group in self._trainer.optimizers[0].param_groups for p in group["params"])
        parameters = dict.fromkeys((*self._module.parameters(), *in_optimizer))
        for parameter in parameters:
            parameter.grad = None
        return [parameter for parameter in parameters if parameter.requires_grad]

    def _empty_total(self, trainable: list[Tensor]) -> ClippedSum:
        if self._total is None or list(map(id, trainable)) != list(map(id, self._total.parameters)):
            refuse_parameters(self._module, trainable)
            self._total = ClippedSum(trainable)
        self._total.restart(self.clip_norm)
        return self._total

    def _rehearse(self, trainable: list[Tensor], population: Population, physical_size: int) -> None:
        refuse_parameters(self._module, trainable)
        raw = self._settings.log_raw_metrics
        rehearse(self._module, self._engine, self._step, population, trainable, self._withholding, physical_size, raw)
        self._withheld_outputs |= StandIn(self._engine.extra_outputs, population.batch_size).batch()
        if self._settings.compile:
            self._engine.compile(WatchedInputs(self._trainer, self._step))

    def _refuse_if_unplanned(self, loader: PoissonLoader) -> None:
        planned = (self.plan.units, self._record.process_batch_size)
        now = (loader.population.size, loader.population.batch_size * self._trainer.accumulate_grad_batches)
        if now != planned or loader.population.unit != self.plan.unit:
            raise PrivacyError(
                f"The run was planned for {planned[0]:,} examples in batches of {planned[1]:,}, and the train loader "
                f"now gives {now[0]:,} in batches of {now[1]:,}. Keep the dataset size, `batch_size` and "
                "`accumulate_grad_batches` the same throughout; `max_physical_batch_size` sets the memory use."
            )

    def _report_slow_spots(self) -> None:
        if new := [spot for spot in self._engine.slow_spots() if spot not in self._reported_slow_spots]:
            self._reported_slow_spots.update(new)
            rank_zero_warn("Private gradients are exact but fall back to a slower path. " + " ".join(new))
