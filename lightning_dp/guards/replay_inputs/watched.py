"""The Python values that a step depends on, so that `compile=True` never replays a stale one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from lightning.pytorch import Trainer

from lightning_dp._compat import lightning_internals
from lightning_dp._compat.patching import replaced
from lightning_dp.engine.branches import Lazy
from lightning_dp.engine.seeding import python_random_state
from lightning_dp.guards.replay_inputs.python_state import CodeReads, describe


class StepWithArguments(Protocol):
    """The user's step, with what it is given after the batch."""

    arguments: tuple[Any, ...]


class _Spy:
    """Passes for an object, and notes which of its attributes are read."""

    def __init__(self, target: Any, reads: set[str]) -> None:
        vars(self).update(_target=target, _reads=reads)

    def __getattr__(self, name: str) -> Any:
        self._reads.add(name)
        return getattr(self._target, name)


class _WatchedIndex(Lazy):
    """Stands for `batch_idx`, and calls `read` only if the step uses its value."""

    __slots__ = ("_value",)

    def __init__(self, read: Callable[[], Any]) -> None:
        self._value = read  # type: ignore[method-assign]


class WatchedInputs:
    """The model's attributes, and whichever globals, Trainer attributes and `batch_idx` the step is seen to read.

    Privacy rests on it too: the private batch size decides whether a pass is replayed, so the two must not differ.
    """

    def __init__(self, trainer: Trainer, step: StepWithArguments) -> None:
        self._trainer, self._step = trainer, step
        self._device_type = trainer.strategy.root_device.type
        self._trainer_reads: set[str] = set()
        self._code = CodeReads()
        self._reads_index = False
        #: Counts passes that drew Python or NumPy random numbers, wrote attributes or read a file, as no replay would.
        self._unrepeatable = 0

    def key(self) -> list[Any]:
        of_trainer = (getattr(self._trainer, name) for name in sorted(self._trainer_reads | self._code.of_trainer))
        values = (self._trainer.lightning_module, *self._classes(), *self._code.global_values(), *of_trainer)
        arguments = self._step.arguments if self._reads_index else None
        return [self._unrepeatable, arguments, *describe(values, self._code.names, self._device_type)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module, arguments, before = self._trainer.lightning_module, self._step.arguments, self._side_effects()

        def read_index() -> Any:
            self._reads_index = True
            return arguments[0]

        watched = tuple(_WatchedIndex(read_index) for _ in arguments)
        with (
            lightning_internals.with_trainer(module, _Spy(self._trainer, self._trainer_reads)),
            replaced(self._step, "arguments", watched),
            self._code.tracing(),
        ):
            yield
        self._unrepeatable += self._code.reaches_outside or self._side_effects() != before

    def _side_effects(self) -> list[Any]:
        attributes = describe([self._trainer.lightning_module], frozenset(), self._device_type)
        return [python_random_state(), *attributes]

    def _classes(self) -> Iterable[type]:
        """Where a setting may be kept as a class attribute."""
        return dict.fromkeys(map(type, self._trainer.lightning_module.modules()))
