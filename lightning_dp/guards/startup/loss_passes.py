"""Runs the user's step on ordinary batches, repeatably, and boils each gradient down to what the loss check needs."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_dp._compat.torch_internals import TorchDispatchMode
from lightning_dp.engine.branches import Randomness
from lightning_dp.engine.seeding import python_random_state, seeded
from lightning_dp.engine.single_example import SingleExampleMode, loss_in
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.startup.loss_terms import FixedWeights, term_kinds
from lightning_dp.guards.startup.single_passes import fold


class NoEvidence(Exception):
    """The step failed on these rows, or its gradient was not finite."""


@dataclass
class TrainedParts:
    """What a pass trains: the names of the parameters that get a gradient, and the kinds of term in its loss."""

    parameters: set[str] = field(default_factory=set)
    terms: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.parameters or self.terms)

    def add(self, other: "TrainedParts") -> None:
        self.parameters |= other.parameters
        self.terms |= other.terms

    def keep(self, other: "TrainedParts") -> None:
        self.parameters &= other.parameters
        self.terms &= other.terms

    def beyond(self, other: "TrainedParts") -> "TrainedParts":
        """torch may compute the same term with other operations for one row, so a term counts only as one more."""
        terms = self.terms - other.terms if len(self.terms) > len(other.terms) else set()
        return TrainedParts(self.parameters - other.parameters, terms)


class _Reads(TorchDispatchMode):
    """Notes whether a value in a tensor has decided a shape or reached Python, where it can choose a branch."""

    has_read = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.has_read |= torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        return func(*args, **(kwargs or {}))


class Observer(SingleExampleMode):
    """Notes the coarsest precision that the step computes in, and the sizes of what it computes."""

    def __init__(self, device: torch.device, keeps_autocast: bool) -> None:
        super().__init__()
        self._device_type, self._keeps_autocast = device.type, keeps_autocast
        self.has_autocast = False
        #: The relative error of the coarsest number format on the way to the loss.
        self.rounding = 0.0
        #: A hash of the sizes of all tensors made.
        self.sizes = 0

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if kwargs.get("scale_grad_by_freq"):  # Counted within each example, it still does its job.
            kwargs = {**kwargs, "scale_grad_by_freq": False}
        is_autocast = torch.is_autocast_enabled(self._device_type)
        self.has_autocast |= is_autocast
        if is_autocast and not self._keeps_autocast:
            with torch.autocast(self._device_type, enabled=False):
                output = func(*args, **kwargs)
        else:
            output = func(*args, **kwargs)
        if isinstance(output, Tensor):
            self.sizes = hash((self.sizes, output.numel()))
            if output.requires_grad:
                self.rounding = max(self.rounding, torch.finfo(output.dtype).eps)
        return output


class BatchPasses:
    """Plain autograd on whole batches. Each method makes one pass, and leaves the model and generators unchanged."""

    def __init__(
        self,
        step: Callable[[Sequence[int]], Any],
        trial: Callable[[], AbstractContextManager[Any]],
        parameters: dict[str, Tensor],
        progress: Callable[[], None],
    ) -> None:
        self._step, self._trial, self._progress = step, trial, progress
        self.parameters = parameters
        self._device = next(iter(parameters.values())).device
        #: What the latest pass showed.
        self.observer = Observer(self._device, keeps_autocast=True)
        #: Whether any pass has drawn from the global generators of torch, NumPy or Python.
        self.has_drawn = False
        #: Whether other rows could bring out a term: the step has branched on its data, or a term has had no weight.
        self.may_hide_terms = False

    def has_loss(self, rows: Sequence[int]) -> bool:
        """Whether there is something to minimise. It keeps no activations, so it fits batches too large to train on."""
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.new_empty(0), lambda empty: empty)
        with forgetting, self._loss(rows, seed=0) as loss:
            return loss is not None and bool(loss.isfinite() and loss != 0)

    def parts(self, rows: Sequence[int], seed: int, backward: bool = True) -> TrainedParts:
        """What these rows train; without `backward`, only the terms. What is not finite trains nothing."""
        reads = _Reads()
        is_watched = len(rows) > 1 and not self.may_hide_terms
        with self._loss(rows, seed, reads if is_watched else None) as loss:
            self.may_hide_terms |= reads.has_read
            if loss is None:
                return TrainedParts()
            kinds = term_kinds(loss)
            self.may_hide_terms |= len(rows) > 1 and not all(kinds.values())
            terms = {kind for kind, has_weight in kinds.items() if has_weight}
            if not backward:
                return TrainedParts(terms=terms if loss.isfinite() else set())
            norms = torch.stack([part.norm() for part in self._folded({loss: None})]).cpu()
        if not norms.isfinite().all():
            return TrainedParts()
        # Rounding must not pass for a batch's gradient. For an example, any gradient will do.
        is_trained = norms > (1e-6 * norms.max() if len(rows) > 1 else 0)
        return TrainedParts(set(itertools.compress(self.parameters, is_trained.tolist())), terms)

    def sketch(self, rows: Sequence[int], seed: int, weights: FixedWeights | None = None) -> Tensor:
        """A short linear summary of the gradient, which is taken with fixed `weights` if they are given."""
        # Another scale gives other rounding errors, so that they average out over seeds as random draws do.
        scale = random.Random(seed).uniform(0.5, 1.0)
        with self._loss(rows, seed, keeps_autocast=False) as loss:  # Its rounding would hide a small term.
            terms: dict[Any, Tensor] = {}
            if loss is not None:
                terms = weights.terms(loss) if weights else {loss: torch.ones_like(loss)}
            sketch = torch.cat(self._folded({term: weight * scale for term, weight in terms.items()})).cpu().double()
        if not sketch.isfinite().all():
            raise NoEvidence
        return sketch / scale

    @contextlib.contextmanager
    def _loss(
        self, rows: Sequence[int], seed: int, reads: _Reads | None = None, keeps_autocast: bool = True
    ) -> Iterator[Tensor | None]:
        self.observer = Observer(self._device, keeps_autocast)
        with self._trial(), seeded(seed, self._device), torch.enable_grad():
            of_torch, of_python = Randomness(self._device), python_random_state()
            try:
                with self.observer, reads or contextlib.nullcontext():
                    loss = loss_in(self._step(rows))
                self.has_drawn = self.has_drawn or of_torch.was_used() or of_python != python_random_state()
                yield loss if loss is not None and loss.requires_grad else None
            except PrivacyError:
                raise
            except Exception:  # A step may run on single examples only, and the error's text could quote data.
                raise NoEvidence from None
            finally:
                self._progress()

    def _folded(self, terms: dict[Any, Any]) -> list[Tensor]:
        parameters = list(self.parameters.values())
        gradients: Sequence[Tensor | None] = [None] * len(parameters)
        if terms:
            gradients = torch.autograd.grad(list(terms), parameters, list(terms.values()), allow_unused=True)
        return [fold(gradient, parameter) for gradient, parameter in zip(gradients, parameters, strict=True)]
