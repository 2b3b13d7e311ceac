"""Runs the user's step on made-up input, and finds an input on which it runs."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_dp._compat.patching import replaced
from lightning_dp.engine.seeding import seeded
from lightning_dp.engine.single_example import SingleExampleMode, loss_in
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_harm.influence import CheckedOnTheCpu
from lightning_dp.guards.no_harm.made_up import MadeUp, Template
from lightning_dp.guards.no_trace.guard import StateGuard


class Failed(Exception):
    """The step does not run on this input."""


class MadeUpStep:
    """The user's step as it runs on made-up input: seeded and silent. Use it inside the guard's `step`."""

    def __init__(self, step: Callable[[Any], Any], guard: StateGuard, device: torch.device) -> None:
        self._step, self._guard, self._device = step, guard, device
        #: Called after each pass.
        self.progress: Callable[[], None] = lambda: None

    def run(self, batch: Any, seed: int = 0, is_proven: bool = False) -> Any:
        """What it writes stays until it is undone. `is_proven` says that the step has run on this input before."""
        is_safe = is_proven or self._device.type == "cpu"
        with seeded(seed, self._device), _silenced(), contextlib.nullcontext() if is_safe else CheckedOnTheCpu():
            try:
                with self._guard.plain_pass(), SingleExampleMode():
                    return self._step(batch)
            except Exception:
                raise Failed from None
            finally:
                self.progress()

    def loss(self, batch: Any) -> float:
        try:
            loss = loss_in(self.run(batch))
        except PrivacyError:
            raise Failed from None
        return 0.0 if loss is None else float(loss.detach())

    def find(self, template: Template, real_batch: Callable[[], Any], resizes: bool) -> MadeUp | None:
        """One with a finite loss if there is any, since the step may stop short without one."""
        for needs_finite_loss in (True, False):
            self._any_ran = False
            accepts = partial(self._accepts, template=template, real=real_batch, needs_finite_loss=needs_finite_loss)
            if (found := template.search(accepts, resizes)) or not self._any_ran:
                return found
        return None

    def _accepts(self, made_up: MadeUp, template: Template, real: Callable[[], Any], needs_finite_loss: bool) -> bool:
        """The step must run on it, and what it then builds lazily must serve real examples, whose sizes are others."""
        try:
            with self.undone():
                loss = self.loss(made_up.batch())
                self._any_ran = True
                if needs_finite_loss and not math.isfinite(loss):
                    return False
                if made_up.shapes == template.made_up.shapes or not self._guard.snapshot.changed():
                    return True
                after_this = self.loss(real())
        except Failed:
            return False
        with contextlib.suppress(Failed), self.undone():
            self.run(replace(template.made_up, fill=made_up.fill).batch())
            after_full_size = self.loss(real())
            return math.isclose(after_this, after_full_size, rel_tol=1e-3, abs_tol=1e-6) or math.isnan(after_full_size)
        return True

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._guard.snapshot.restore()


def _silenced() -> contextlib.AbstractContextManager[None]:
    """A warning about made-up input would only mislead."""
    return replaced(warnings, "showwarning", lambda *_, **__: None)
