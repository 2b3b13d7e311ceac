"""Runs the user's step on private examples, so that nothing of them comes out but what goes into a sum."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_dp.callbacks import AugmentationMultiplicity, PerSampleGradients
from lightning_dp.gradients import ClippedSum, Engine
from lightning_dp.gradients.batch_norm import naming_batch_norm
from lightning_dp.gradients.engine import Group
from lightning_dp.gradients.seeding import python_random_state, seeded
from lightning_dp.gradients.withheld import placeholder
from lightning_dp.mechanism import SecretRandom
from lightning_dp.strategy.collectives import refusing_collectives
from lightning_dp.strategy.loader import PhysicalBatch, PoissonLoader
from lightning_dp.strategy.population import Population
from lightning_dp.strategy.raw_metrics import run_with_logs
from lightning_dp.strategy.rehearsal import rehearse
from lightning_dp.strategy.stand_in import StandIn
from lightning_dp.strategy.step_inputs import WatchedInputs
from lightning_dp.strategy.user_step import UserStep
from lightning_dp.strategy.withholding import Withholding


class StepRunner:
    def __init__(
        self, trainer: Trainer, training_step: Callable[..., Any], raw_metrics: bool, random: SecretRandom
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._raw_metrics, self._random = raw_metrics, random
        self.step = UserStep(trainer, training_step)
        self.withholding = Withholding(trainer, raw_metrics)
        self._engine = (PerSampleGradients.of(trainer) or PerSampleGradients()).engine(self._module, self.step)
        self._withheld_outputs: dict[str, Any] = {"loss": placeholder(device=self._module.device)}
        self._reported_slow_spots: set[str] = set()

    def rehearse(self, population: Population, trainable: list[Tensor], physical_size: int) -> None:
        terms = (self.withholding, physical_size, self._raw_metrics)
        with self._secretly_seeded(), self._withheld():
            rehearse(self._module, self._engine, self.step, population, trainable, *terms)
            if AugmentationMultiplicity.of(self._trainer):
                self._warn_of_equal_views(population, trainable)
        self._withheld_outputs |= StandIn(self._engine.extra_outputs, population.batch_size).batch()

    def _warn_of_equal_views(self, population: Population, trainable: list[Tensor]) -> None:
        drew = []

        def watched(batch: Any, is_mapped: bool) -> Any:
            before = python_random_state()
            output = self.step(batch, is_mapped)
            drew.append(python_random_state() != before)
            return output

        first = map(self.step.ready, population.rows.examples(np.zeros(1, np.int64)))
        Engine(self._module, watched).accumulate(first, ClippedSum(trainable), keep_state=False)
        if any(drew):
            rank_zero_warn(
                "The step draws Python or NumPy random numbers, which all views of an example share. If that is your "
                "augmentation, `AugmentationMultiplicity` gains nothing: move it into the dataset, or draw from torch."
            )

    def compile(self) -> None:
        self._engine.compile(WatchedInputs(self._trainer, self.step))

    def survey(self, batches: Iterable[PhysicalBatch], total: ClippedSum) -> None:
        """Add the batches to `total`, and leave the model as it was."""
        with self._secretly_seeded(), self._withheld():
            groups = (self.step.ready(group) for batch in batches for group in batch.groups)
            self._engine.accumulate(groups, total, keep_state=False)

    def train(self, batches: Iterable[PhysicalBatch], total: ClippedSum, loader: PoissonLoader) -> dict[str, Any]:
        """Add one step's batches to `total`. Returns what callbacks get as `outputs`."""
        plain_batches = []

        def examples() -> Iterator[Group]:
            for batch in batches:
                plain_batches.extend([] if batch.plain is None else [(batch.plain, batch.size)])
                yield from map(self.step.ready, batch.groups)

        with self._secretly_seeded():
            with self._withheld():
                self._engine.accumulate(examples(), total, keep_state=not self._raw_metrics)
            if self._raw_metrics and not plain_batches and self._trainer.world_size > 1:
                # The other processes wait for this one in every synchronised `self.log`.
                plain_batches.append((loader.any_row(self._random), 1))
            outputs = run_with_logs(self._module, self.step, plain_batches) if plain_batches else None
        self.withholding.announce(self._engine.guard.withheld_names)
        self._report_slow_spots()
        return outputs or self._withheld_outputs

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
