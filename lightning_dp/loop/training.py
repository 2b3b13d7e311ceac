"""A planned run in progress: it draws each sample, has the runner sum its clipped gradients, and releases the sum."""

import math
from dataclasses import replace

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp import messages, provenance
from lightning_dp.accounting import Ledger, Receipt, advice
from lightning_dp.accounting.earlier_runs import spent_by
from lightning_dp.core import QuantileSearch, Sampler, Settings
from lightning_dp.core.books import Books
from lightning_dp.core.clip_norms import ClipNorms
from lightning_dp.core.noise_check import check_kernels
from lightning_dp.core.parameter_groups import Unfreezing, optimized
from lightning_dp.core.placement import Placement
from lightning_dp.core.step import PrivateStep
from lightning_dp.data.fingerprint import StableOrder
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.engine.norm_survey import NormSurvey
from lightning_dp.guards.no_harm.padding_rows import Table, stored_weight
from lightning_dp.guards.runner import StepRunner
from lightning_dp.guards.startup.refusals import refuse_parameters


def with_earlier_runs(ledger: Ledger, model: nn.Module | None, settings: Settings) -> Ledger:
    """Add to the ledger the training that the model has had before."""
    if model is not None and not settings.new_people:
        for earlier in provenance.ledgers_of(model):
            ledger.inherit(earlier)
    return ledger


class Training:
    """What `Trainer.fit` and `PrivateLoop` share. Call `sum_gradients` and `release` for each step, then `close`."""

    def __init__(
        self, books: Books, runner: StepRunner, optimizer: Optimizer, units: int, placement: Placement
    ) -> None:
        """`books` are planned, and `units` is how many this process samples from."""
        self.books, self._runner, self._model, self._optimizer = books, runner, runner.model, optimizer
        self.step = PrivateStep(books, ClipNorms(books.policy, books.record, self._model, optimizer), units, placement)
        self.placement = placement
        self.ledger, self.plan = books.ledger, self.step.plan
        messages.inform("\n".join([self.plan.describe(), *self._advice()]))
        self._unfreezing = Unfreezing(self._model, optimizer, self.plan.budget.phases if self.plan.budget else ())
        self._order = StableOrder(runner.step.device) if self.plan.bands > 1 else None
        self.has_begun = False
        self._padded_tables: list[Table] = []
        self._live_epsilon: tuple[float, float] = -1, 0.0
        self.trail = provenance.Trail(self._model)
        self.trail.begin(self.ledger)

    @property
    def is_over(self) -> bool:
        return self.plan.last_step is not None and self.ledger.steps >= self.plan.last_step

    def prepare(self, loader: PoissonLoader) -> None:
        """What comes before the first step: the start-up checks, and the estimate of the clip norm."""
        trainable = self._trainable()
        physical_size = self._physical_size(loader) or loader.rows_in_a_batch
        check_kernels(trainable)
        in_passes = self.placement.in_passes(trainable)
        with self.placement.whole_model():
            self._runner.check(loader.population, self.placement.to_check(in_passes), physical_size)
            self.ledger.caveats |= self._runner.caveats(loader.population, self.books.known_releases())
            self._padded_tables = self._runner.tables_with_fixed_padding()
            self._precondition(loader, in_passes)
        if (search := self.books.policy.initial_clip_norm) and (receipt := self.books.clip_norm_receipt) is not None:
            self._estimate_clip_norms(search, receipt, loader, trainable, self._physical_size(loader) or physical_size)
        self._runner.plan_replay(loader, self.plan, self._physical_size(loader))
        self.has_begun = True

    def sum_gradients(self, loader: PoissonLoader, epoch: int) -> None:
        """Draw a Poisson sample, and take the clipped sum of its gradients."""
        if self._order:
            self._order.refuse_if_changed(loader.population, epoch)
        with_plain = self.books.policy.settings.log_raw_metrics
        total = self.step.empty_sum(self._trainable())
        batches = loader.draw(self.step.sampler, self.ledger.steps, self._physical_size(loader), with_plain)
        with self.placement.whole_model():
            self._precondition(loader, total.parameters)
            self._runner.train(batches, total, loader)

    def release(self) -> None:
        """Leave the noised gradient in each parameter's `.grad`."""
        self.step.release()
        for table in self._padded_tables:  # torch keeps this row as it is, and models add it up as if it were zero.
            if table.weight.grad is not None and table.padding_idx is not None:
                self.placement.clear_row(table.weight.grad, table.padding_idx)
        if observe_noise := getattr(self._optimizer, "observe_noise", None):
            observe_noise(self.step.gradient_noise())

    def figures(self) -> dict[str, float]:
        """What may be logged as `privacy/*`. All of it is public, or released already."""
        ledger, plan, norms = self.ledger, self.plan, self.step.clip_norms
        epsilon, (earlier_epsilon, earlier_delta) = ledger.epsilon(), spent_by(ledger.earlier_runs)
        values = {
            "epsilon": earlier_epsilon + epsilon,
            "delta": earlier_delta + plan.delta,
            "epsilon_remaining": max(0.0, plan.budget.epsilon - epsilon) if plan.budget else math.inf,
            "noise_multiplier": plan.schedule.sigma(max(0, ledger.steps - 1)),
            "max_grad_norm": norms.overall,
        }
        if plan.budget and plan.budget.phases:
            values["phase"] = plan.schedule.phase(ledger.steps - 1) + 1.0
        if len(norms.names) > 1 and self.books.policy.adaptive_clipping:
            each = zip(norms.names, norms.values.tolist(), strict=True)
            values |= {f"max_grad_norm/{name}": value for name, value in each}
        if (clipped_fraction := self.step.clipped_fraction()) is not None:
            values["clipped_fraction"] = clipped_fraction
        if (loss := self.step.train_loss.mean("epoch")) is not None:
            values["train_loss"] = loss
        return {f"privacy/{name}": value for name, value in values.items()}

    def live_figures(self, steps_ahead: int = 0) -> dict[str, float]:
        """ε as it will be that many steps from now, and the loss over the steps since the last call."""
        steps = min(self.ledger.steps + steps_ahead, self.plan.last_step or math.inf)
        if self._live_epsilon[0] != steps:
            own = replace(self.ledger, steps=int(steps)).epsilon()
            self._live_epsilon = steps, spent_by(self.ledger.earlier_runs)[0] + own
        loss = self.step.train_loss.mean("recent")
        self.step.train_loss.restart("recent")
        return {"privacy/epsilon": self._live_epsilon[1]} | ({} if loss is None else {"privacy/train_loss": loss})

    def end_epoch(self) -> None:
        self.step.unclipped_fractions.clear()
        self.step.train_loss.restart("epoch")
        self.trail.note(self.ledger)

    def update_record(self) -> None:
        """Before the record is saved."""
        self.step.clip_norms.remember()
        self.trail.note(self.ledger)
        self.books.dataset_budget.note_resumable()

    def close(self, has_ended: bool) -> None:
        """A run that was cut off has not ended, and a restart goes on counting its steps."""
        try:
            self.trail.end(self.ledger)
        finally:
            self.books.journal.close(has_ended)
        self.update_record()
        self.step.close()

    def _advice(self) -> list[str]:
        policy = self.books.policy
        kernels = (stored_weight(layer) for layer in self._model.modules() if isinstance(layer, nn.Conv2d))
        convolves = any(kernel is not None and kernel.requires_grad for kernel in kernels)
        is_free = not policy.adaptive_clipping and policy.settings.noise_multiplier is None
        on_noise = advice.on_correlated_noise(self.plan) if is_free and policy.settings.bands == 1 else []
        return [*on_noise, *([advice.PRECONDITIONING] if convolves and not policy.preconditioner else [])]

    def _trainable(self) -> list[Tensor]:
        """Whatever is trainable now, which may change during a run. Clears all gradients."""
        self._unfreezing.enter(self.plan.schedule.phase(self.ledger.steps))
        parameters = dict.fromkeys((*self._model.parameters(), *optimized(self._optimizer)))
        for parameter in parameters:
            parameter.grad = None
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if not self.step.has_parameters(trainable):
            refuse_parameters(self._model, trainable)
        return trainable

    def _precondition(self, loader: PoissonLoader, trainable: list[Tensor]) -> None:
        rows = min(filter(None, (self.books.policy.settings.max_physical_batch_size, loader.population.batch_size)))
        self._runner.precondition(loader, trainable, self.ledger.steps, self.plan, rows)

    def _physical_size(self, loader: PoissonLoader) -> int | None:
        own_limit = loader.rows_in_a_batch if loader.exceeds_own_batches(self.plan.batch_size) else None
        limits = self.books.policy.settings.max_physical_batch_size or own_limit, self._runner.most_rows
        return min(filter(None, limits), default=None)

    def _estimate_clip_norms(
        self, search: QuantileSearch, receipt: Receipt, loader: PoissonLoader, trainable: list[Tensor], size: int
    ) -> None:
        total = self.step.empty_sum(trainable)
        survey, units = NormSurvey(total.parameters, list(total.group_of.values())), self.plan.units
        search.refuse_if_swamped(receipt, units, survey.group_count)
        rate = search.sample_rate(receipt, units, survey.group_count)
        sampler = Sampler(loader.shard_size, rate, self.step.sampler.random)
        with self.placement.whole_model():
            self._runner.survey(loader.draw(sampler, 0, size, with_plain=False), survey)
        self.books.dataset_budget.before_step(self.books.journal)
        norms = search.release(survey.norms(), rate * units, receipt, self.step.random, self.books.processes)
        self.step.clip_norms.move_to(norms)
