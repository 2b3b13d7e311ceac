"""Runs the user's step on private examples, so that nothing of them comes out but what goes into a sum."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_dp import messages
from lightning_dp.accounting.plan import Plan
from lightning_dp.core import Policy, SecretRandom
from lightning_dp.data.loader import PhysicalBatch, PoissonLoader
from lightning_dp.data.population import Population
from lightning_dp.engine import ClippedSum, Engine, Examples
from lightning_dp.engine.batch_norm import naming_batch_norm
from lightning_dp.engine.clipping import Sink
from lightning_dp.engine.engine import Group, plain_gradient
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.units import SpreadUnit
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.collectives import refusing_collectives
from lightning_dp.guards.no_harm.padding_rows import Table
from lightning_dp.guards.no_harm.public_pass import PublicPass
from lightning_dp.guards.no_trace.guard import StateGuard
from lightning_dp.guards.no_trace.tensors import HOLLOW
from lightning_dp.guards.preconditioning.factors import Factors
from lightning_dp.guards.preconditioning.inputs import public_examples
from lightning_dp.guards.replay.renewal import GRAPHS, Recordings
from lightning_dp.guards.replay.shapes import shapes_to_record
from lightning_dp.guards.replay.watched import StepInputs
from lightning_dp.guards.startup.checks import StartupChecks
from lightning_dp.guards.startup.padding_check import PaddingCheck
from lightning_dp.guards.startup.preparation import fitted_transformer, has_overlapping_windows
from lightning_dp.guards.user_step import UserStep

_FEW_PASSES = 8
_RAGGED = (
    "They share passes if the collate function pads them and the model masks that padding. Otherwise, pad or crop each "
    "to one of a few fixed sizes in the dataset."
)


class StepRunner:
    """The engine, inside the guards. `random` seeds what the step draws, such as dropout."""

    def __init__(
        self, model: nn.Module, step: UserStep, guard: StateGuard, policy: Policy, random: SecretRandom
    ) -> None:
        self.model, self.step, self._guard, self._policy, self._random = model, step, guard, policy, random
        self._engine = Engine(model, step, policy.gradient_mode == "one_by_one", step.loss_scale)
        self._public = PublicPass(model, guard, step)
        self._reported_slow_spots: set[str] = set()
        self._padding: PaddingCheck | None = None
        self._recordings: Recordings | None = None
        self._factors: Factors | None = None
        self._is_ragged = False
        #: The most rows in a pass, if the model asks to save memory.
        self.most_rows: int | None = None

    def check(self, population: Population, trainable: list[Tensor], physical_size: int) -> None:
        """All that comes before the first charge."""
        checks = StartupChecks(self.model, self._engine, self._guard, self.step, population, trainable, physical_size)
        with self._secretly_seeded(), self._withheld():
            self._settle_step(checks)
            self.most_rows = checks.fit_memory()
            checks.choose_route()
            checks.check_loss_scale()
            self._public.prepare(population, checks.writes or checks.reads, checks.progress)
            checks.check_state(self._public.has_input, self._policy.settings.log_raw_metrics)
            self._refuse_float16_fallback()
            self._check_outputs(checks, population)
            checks.check_loss()
            self._padding = checks.choose_padding() if self._policy.pads else None
            if self._policy.views > 1:
                checks.warn_of_equal_views()

    def caveats(self, population: Population, releases: Collection[list[float]] | None) -> set[str]:
        """What can be seen of how the data was prepared, and a warning for each. `releases` are those paid for."""
        found = set()
        with self._secretly_seeded(), self._withheld(), self._guard.step():
            if self._guard.fetch(partial(has_overlapping_windows, population, self._policy.settings.random("pairs"))):
                found.add("overlapping_windows")
                messages.warn(
                    "Neighbouring rows are overlapping windows of one series, and ε protects one window only. To "
                    "protect a person, wrap the dataset in `PrivacyUnits` with each window's series as its id."
                )
        if name := fitted_transformer([self.model, *self._guard.others, *self._guard.outside], releases):
            found.add("fitted_preprocessing")
            messages.warn(
                f"The model or its data holds a fitted `{name}`. If that was fitted on the training set, ε does not "
                "hold. Scale by public constants, by each example's own values, or with a `PrivateScaler` that is "
                "fitted under this run's Trainer, as in `setup`."
            )
        return found

    def tables_with_fixed_padding(self) -> list[Table]:
        """After the checks."""
        with seeded(0, self.step.device), self._withheld():
            return self._public.tables_with_fixed_padding()

    def precondition(self, loader: PoissonLoader, trainable: list[Tensor], step: int, plan: Plan, rows: int) -> None:
        """Before each step, if the policy asks for it. `rows` is the most in a pass."""
        if (choice := self._policy.preconditioner) is None:
            return
        if self._factors is None:
            with seeded(0, self.step.device), self._withheld(), self._public.without_placeholders():
                draw = public_examples(choice.public, loader, self._public.random_inputs)
            self._factors = Factors(choice, self.model, self._engine, self.step, self._guard, draw)
        if self._factors.is_due(trainable, step, plan):
            with self._withheld(), self._public.without_placeholders():
                self._factors.refresh(trainable, step, rows)

    def survey(self, batches: Iterable[PhysicalBatch], sink: Sink) -> None:
        """Hand the batches' gradients to `sink`, and leave the model as it was."""
        with self._secretly_seeded(), self._withheld(), self._guard.step():
            self._accumulate(self._groups(batches, []), sink)

    def plan_replay(self, loader: PoissonLoader, plan: Plan, physical_size: int | None) -> None:
        """After the checks."""
        wish = self._policy.settings.compile
        if wish is False or not self._engine.is_mapping or self.step.device.type not in GRAPHS:
            return
        with seeded(0, self.step.device), self._withheld():
            padding = self._padding.padding if self._padding else None
            shapes = shapes_to_record(loader, plan, self._policy, physical_size, padding, self._guard)
        if shapes:
            shapes = shapes._replace(templates=list(map(self.step.ready, shapes.templates)))
            terms = self._engine, self._guard, self._withheld, self._step_inputs()
            self._recordings = Recordings(*terms, shapes, is_forced=bool(wish))

    def train(self, batches: Iterable[PhysicalBatch], total: ClippedSum, loader: PoissonLoader) -> None:
        """Add one step's gradients to the empty sum, and advance the model's own state."""
        replay = self._recordings.for_step(total) if self._recordings else None
        public_seed, started = self._random.seed(), time.perf_counter()
        plain_batches: list[tuple[Any, int]] = []
        with self._secretly_seeded():
            groups = self._groups(batches, plain_batches)
            groups = replay.add(groups) if replay else groups
            # Tensors that go straight into a replay meet no code of the user's, so there is nothing to guard.
            is_direct = replay and not self._public.fetches_with_user_code and not self._public.is_active
            if not is_direct or (left := list(itertools.islice(groups, 1))):
                with self._withheld(), self._public.without_placeholders(), self._guard.step():
                    self._accumulate(itertools.chain(left, groups) if is_direct else groups, total)
                    self._public.advance(public_seed, only_registered=self._policy.settings.log_raw_metrics)
            self._refuse_float16_fallback()
            self._log(plain_batches, loader)
        if new := [spot for spot in self._slow_spots() if spot not in self._reported_slow_spots]:
            self._reported_slow_spots.update(new)
            messages.warn(
                f"Private gradients are exact but fall back to a slower path{self._cost(started, loader)}. "
                + " ".join(new)
            )
        elif self._is_ragged and self._engine.is_mapping and not self._reported_slow_spots:
            self._reported_slow_spots.add(_RAGGED)
            messages.warn(
                f"Examples of different shapes run in separate passes{self._cost(started, loader)}. {_RAGGED}"
            )

    def _refuse_float16_fallback(self) -> None:
        """Plain autograd overflows where the fast route does not, so one record would decide whether others count."""
        if self.step.loss_scale != 1 and not self._engine.is_mapping and self._policy.gradient_mode != "one_by_one":
            raise PrivacyError(
                "With `16-mixed`, examples cannot leave the fast path by themselves. Add the callback "
                f'`PerSampleGradients("one_by_one")`, or use `bf16-mixed`. {" ".join(self._engine.slow_spots())}'
            )

    def _slow_spots(self) -> list[str]:
        obstacle = self._recordings.obstacle if self._recordings and self._policy.settings.compile else None
        unrecorded = [f"`compile=True` cannot replay steps, because {obstacle}."] if obstacle else []
        return self._engine.slow_spots() + unrecorded

    def _step_inputs(self) -> StepInputs:
        return StepInputs(self.model, self.step)

    def _cost(self, started: float, loader: PoissonLoader) -> str:
        """Times one ordinary batch, to set the step that has just ended beside it."""
        private, population = time.perf_counter() - started, loader.population
        total_rows = min(loader.rows_in_a_batch, population.size)
        rows = min(filter(None, (total_rows, self._policy.settings.max_physical_batch_size, self.most_rows)))
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if any(HOLLOW in vars(parameter) for parameter in parameters):  # A whole gradient may not fit.
            return ""
        with contextlib.suppress(Exception), seeded(0, self.step.device), self._withheld():
            with self._guard.step(), self._guard.trial():
                self._guard.data_was_read()  # Some kernels write to their arguments unannounced.
                started = time.perf_counter()
                plain_gradient(self.step.on_plain_batch(population.rows.batch(np.arange(rows))), parameters)
                ordinary = (time.perf_counter() - started) * total_rows / rows
            return f" (this step took {private / ordinary:.1f} times as long as an ordinary batch)"
        return ""

    def _settle_step(self, checks: StartupChecks) -> None:
        """For a framework that withholds values from the step: find those that its loss needs."""

    def _check_outputs(self, checks: StartupChecks, population: Population) -> None:
        """For a framework in which a step can log, and return more than its loss."""

    def _log(self, plain_batches: list[tuple[Any, int]], loader: PoissonLoader) -> None:
        """For such a framework too, after each step's passes."""

    def _groups(self, batches: Iterable[PhysicalBatch], plain_batches: list[tuple[Any, int]]) -> Iterator[Group]:
        """Also collects the ordinary batches, if raw metrics need them, with their sizes."""
        fetch = partial(next, iter(batches), None)
        while batch := self._guard.fetch(fetch) if self._public.fetches_with_user_code else fetch():
            if batch.plain is not None:
                plain_batches.append((batch.plain, batch.size))
            check = self._padding
            ready = check.padding.regroup(batch.groups, check.allows, batch.most_rows) if check else batch.groups
            self._is_ragged |= _unpadded_shapes(ready) > _FEW_PASSES
            yield from map(self.step.ready, ready)
            if batch.ends_step:
                return

    def _accumulate(self, groups: Iterable[Group], sink: Sink) -> None:
        with self._guard.reseeding(self._random.seed()):
            self._engine.accumulate(groups, sink, self._guard)

    def _secretly_seeded(self) -> contextlib.AbstractContextManager[None]:
        """Under a known seed, an example's presence would shift the others' random numbers in a known way."""
        return seeded(self._random.seed(), self.step.device)

    @contextlib.contextmanager
    def _withheld(self) -> Iterator[None]:
        with naming_batch_norm(self.model), refusing_collectives():
            yield


def _unpadded_shapes(groups: list[Group]) -> int:
    parts = (part for group in groups for part in (group.parts if isinstance(group, SpreadUnit) else [group]))
    return len({part.outline for part in parts if isinstance(part, Examples) and not part.is_padded})
