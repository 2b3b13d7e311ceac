"""Whether padding leaves an example's gradient as it is. Only then is it padded.

That is decided on made-up input. If a record decided it, that one record could change every other's gradient.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_dp.data.padding import Padding, Sizes, least_size
from lightning_dp.engine import Engine, Examples
from lightning_dp.engine.arithmetic import ieee_float32
from lightning_dp.engine.engine import plain_gradient
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.single_example import SingleExampleMode
from lightning_dp.engine.trees import is_record, leaves_of, rebuild
from lightning_dp.engine.units import UnitSum
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_harm.influence import CheckedOnTheCpu
from lightning_dp.guards.no_harm.made_up import MadeUp
from lightning_dp.guards.no_trace.guard import StateGuard
from lightning_dp.guards.startup.routes import ConstantDraws
from lightning_dp.guards.startup.single_passes import Sketch
from lightning_dp.guards.user_step import UserStep


class PaddingCheck:
    """Compares the engine's gradient of a padded example with plain autograd's of the example as it was.

    Use it inside the guard's `step`.
    """

    def __init__(
        self, padding: Padding, example: Any, engine: Engine, guard: StateGuard, step: UserStep, precision: torch.dtype
    ) -> None:
        """`example` is a batch of one, which lends its types to the made-up ones."""
        self.padding, self._like = padding, MadeUp.like(example, is_record)
        self._engine, self._guard, self._step = engine, guard, step
        self._tolerance = 0.05 if precision.itemsize < 4 else 1e-3
        self._verdicts: dict[Sizes, bool] = {}

    def allows(self, sizes: Sizes) -> bool:
        """Each size is tried when it is first needed, since a model may have a longest input that it can take."""
        if sizes not in self._verdicts:
            (example,) = Examples.group([_made_up(self.padding, self._like, tuple(map(least_size, sizes)))])
            self._verdicts[sizes] = self._error(example, sizes) <= 1
        return self._verdicts[sizes]

    def refuse_if_real_rows_differ(self, examples: list[Examples]) -> None:
        """Falling back would let those rows decide how the others are padded."""
        for example in examples:
            sizes = self.padding.sizes_for([example])
            if sizes and self.allows(sizes) and 10 < self._error(example, sizes) < torch.inf:
                raise PrivacyError(
                    "Padding changes the gradient of some examples, and not that of others, so the model masks it only "
                    "in part. Mask it throughout, or add the callback `PerSampleGradients(padding=False)`."
                )

    def _error(self, example: Examples, sizes: Sizes) -> float:
        """As a multiple of what rounding explains. It is infinite if either pass fails or shows nothing."""
        parameters: list[Tensor] = [
            parameter for parameter in self._guard.model.parameters() if parameter.requires_grad
        ]
        with contextlib.suppress(Exception), self._repeatable():
            with self._guard.trial():
                with SingleExampleMode():
                    output = self._without_dropout(example.alone(0), False)
                plain = Sketch.of(plain_gradient(output, parameters), parameters)
            total, padded = UnitSum(parameters), self.padding.padded(example, sizes)
            with seeded(0, self._step.device):
                self._engine.twin(self._without_dropout).accumulate(
                    [self._step.ready(padded)], total, self._guard, seed=0
                )
            allowed = self._tolerance * (plain.norms() + 0.01 * plain.norms().norm())
            return float((Sketch.of(total.totals, parameters).distances(plain) / allowed).max().nan_to_num(torch.inf))
        return torch.inf

    def _without_dropout(self, batch: Any, is_mapped: bool) -> Any:
        """The guard puts the modes back after each pass."""
        for module in itertools.islice(self._guard.model.modules(), 1, None):
            module.training = False
        return self._step(batch, is_mapped)

    @contextlib.contextmanager
    def _repeatable(self) -> Iterator[None]:
        """With constant draws, and no effect on what the guard has seen of the step under way."""
        guard, device = self._guard, self._step.device
        seen = guard.has_read, guard.has_written
        try:
            checked = contextlib.nullcontext() if device.type == "cpu" else CheckedOnTheCpu()
            # cuDNN's recurrent layers have no backward pass in eval mode.
            with seeded(0, device), ConstantDraws(), ieee_float32(), torch.backends.cudnn.flags(enabled=False), checked:
                yield
        finally:
            guard.has_read, guard.has_written = seen


def _made_up(padding: Padding, like: MadeUp, sizes: Sizes) -> Any:
    """A batch of one of these sizes, whose lengths say so, and none of whose values passes for padding."""
    made_up = like.resized({(leaf, axis): sizes[kind] - less for leaf, axis, kind, less in padding.axes})
    leaves, zeros = (leaves_of(replace(made_up, fill=made_up.fill._replace(integer=n)).batch()) for n in (1, 0))
    for leaf, filler in padding.fillers.items():
        leaves[leaf] = zeros[leaf] if filler.value == 1 else leaves[leaf]
    for leaf, kind in padding.lengths.items():
        leaves[leaf] = leaves[leaf] * sizes[kind]
    return rebuild(padding.structure, iter(leaves))
