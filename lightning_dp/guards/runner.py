"""Runs the user's step on private examples, so that nothing of them comes out but what goes into a sum."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_dp.callbacks import AugmentationMultiplicity, PerSampleGradients
from lightning_dp.core import SecretRandom
from lightning_dp.data.loader import PhysicalBatch, PoissonLoader
from lightning_dp.data.population import Population
from lightning_dp.engine import ClippedSum
from lightning_dp.engine.batch_norm import naming_batch_norm
from lightning_dp.engine.engine import Group
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.withheld import placeholder
from lightning_dp.guards.collectives import refusing_collectives
from lightning_dp.guards.logs.stand_in import StandIn
from lightning_dp.guards.logs.withholding import Withholding
from lightning_dp.guards.no_harm.public_pass import PublicPass
from lightning_dp.guards.replay_inputs.watched import WatchedInputs
from lightning_dp.guards.startup.checks import StartupChecks
from lightning_dp.strategy.guarding import guard_for
from lightning_dp.strategy.raw_metrics import run_with_logs
from lightning_dp.strategy.user_step import UserStep


class StepRunner:
    def __init__(
        self, trainer: Trainer, training_step: Callable[..., Any], raw_metrics: bool, random: SecretRandom
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._raw_metrics, self._random = raw_metrics, random
        self.step = UserStep(trainer, training_step)
        self._guard = guard_for(trainer)
        self.withholding = Withholding(trainer, self._guard, raw_metrics)
        self._engine = (PerSampleGradients.of(trainer) or PerSampleGradients()).engine(self._module, self.step)
        self._public = PublicPass(self._module, self._guard, self.step)
        self._withheld_outputs: dict[str, Any] = {"loss": placeholder(device=self._module.device)}
        self._reported_slow_spots: set[str] = set()

    def stand_in(self, population: Population) -> StandIn:
        """What hooks are shown in place of a batch."""
        with self._secretly_seeded(), self._withheld(), self._public.without_placeholders():
            return StandIn(self._public.batch_to_show(population), population.batch_size)

    def check(self, population: Population, trainable: list[Tensor], physical_size: int) -> None:
        """All that comes before the first charge."""
        terms = (self._trainer, self._engine, self._guard, self.step, population, trainable, physical_size)
        checks = StartupChecks(*terms)
        with self._secretly_seeded(), self._withheld():
            checks.choose_route()
            self._public.prepare(population, checks.writes or checks.reads, checks.progress)
            checks.check_state(self._public.has_input, self._raw_metrics)
            if self.withholding.has_withheld_metrics:
                checks.check_metrics(self.withholding)
            checks.check_loss()
            if AugmentationMultiplicity.of(self._trainer):
                checks.warn_of_equal_views()
            if self._engine.has_extra_outputs:
                self._withheld_outputs |= StandIn(self._public.extra_outputs(), population.batch_size).batch()

    def compile(self) -> None:
        self._engine.compile(WatchedInputs(self._trainer, self.step))

    def survey(self, batches: Iterable[PhysicalBatch], total: ClippedSum) -> None:
        """Add the batches to `total`, and leave the model as it was."""
        with self._secretly_seeded(), self._withheld(), self._guard.step():
            self._accumulate(batches, total)

    def train(self, batches: Iterable[PhysicalBatch], total: ClippedSum, loader: PoissonLoader) -> dict[str, Any]:
        """Add one step's batches to `total`. Returns what callbacks get as `outputs`."""
        public_seed, outputs = self._random.seed(), None
        with self._secretly_seeded():
            with self._withheld(), self._public.without_placeholders(), self._guard.step():
                plain_batches = self._accumulate(batches, total)
                self._public.advance(public_seed, only_registered=self._raw_metrics)
            if self._raw_metrics and not plain_batches and self._trainer.world_size > 1:
                # The other processes wait for this one in every synchronised `self.log`.
                plain_batches.append((loader.any_row(self._random), 1))
            if plain_batches:
                with self._guard.keeping_the_model():
                    outputs = run_with_logs(self._module, self.step, plain_batches)
        self.withholding.announce(self._public.withheld_names)
        self._report_slow_spots()
        return outputs or self._withheld_outputs

    def _accumulate(self, batches: Iterable[PhysicalBatch], total: ClippedSum) -> list[tuple[Any, int]]:
        """Returns the ordinary batches, if raw metrics need them, with their sizes."""
        plain_batches, fetch = [], partial(next, iter(batches), None)

        def groups() -> Iterator[Group]:
            while batch := self._guard.fetch(fetch) if self._public.fetches_with_user_code else fetch():
                if batch.plain is not None:
                    plain_batches.append((batch.plain, batch.size))
                yield from map(self.step.ready, batch.groups)
                if batch.ends_step:
                    return

        with self._guard.reseeding(self._random.seed()):
            self._engine.accumulate(groups(), total, self._guard)
        return plain_batches

    def _secretly_seeded(self) -> contextlib.AbstractContextManager[None]:
        """Under a known seed, an example's presence would shift the others' random numbers in a known way."""
        return seeded(self._random.seed(), self._module.device)

    @contextlib.contextmanager
    def _withheld(self) -> Iterator[None]:
        with self.withholding.during_step(), naming_batch_norm(self._module), refusing_collectives():
            yield

    def _report_slow_spots(self) -> None:
        if new := [spot for spot in self._engine.slow_spots() if spot not in self._reported_slow_spots]:
            self._reported_slow_spots.update(new)
            rank_zero_warn("Private gradients are exact but fall back to a slower path. " + " ".join(new))
