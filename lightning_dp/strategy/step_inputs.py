"""The Python values that a step depends on, so that `compile=True` never replays a stale one."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dp.gradients import replay
from lightning_dp.gradients.branches import Lazy
from lightning_dp.gradients.torch_internals import is_mapped, version
from lightning_dp.strategy.user_step import UserStep
from lightning_dp.strategy.withholding import shadowed

_SCALARS = {bool, int, float, str, type(None)}
_SKIPPED = {"_trainer", "_hparams_initial", "_metric_attributes"} | (
    vars(nn.Module()).keys()
    - {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
)
_DEPTH = 3
_LONG = 1024


class _Spy:
    """Passes for an object, and notes which of its attributes are read."""

    def __init__(self, target: Any, reads: set[str]) -> None:
        vars(self).update(_target=target, _reads=reads)

    def __getattr__(self, name: str) -> Any:
        self._reads.add(name)
        return getattr(self._target, name)


class _WatchedIndex(Lazy):
    __slots__ = ("_value",)

    def __init__(self, read: Callable[[], Any]) -> None:
        self._value = read  # type: ignore[method-assign]


class WatchedInputs:
    """The model's attributes, and whichever of the Trainer's attributes and `batch_idx` the step is seen to read."""

    def __init__(self, trainer: Trainer, step: UserStep) -> None:
        self._trainer, self._step = trainer, step
        self._trainer_reads: set[str] = set()
        self._reads_index = False
        #: Counts passes that drew Python or NumPy random numbers, or wrote attributes. A replay would do neither.
        self._unrepeatable = 0

    def key(self) -> list[Any]:
        key: list[Any] = [self._unrepeatable, self._step.arguments if self._reads_index else None]
        for value in (
            self._trainer.lightning_module,
            *(getattr(self._trainer, n) for n in sorted(self._trainer_reads)),
        ):
            _describe(value, key, _DEPTH, set())
        return key

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module, arguments, before = self._trainer.lightning_module, self._step.arguments, self._side_effects()

        def read_index() -> Any:
            self._reads_index = True
            return arguments[0]

        watched = tuple(_WatchedIndex(read_index) for _ in arguments)
        with (
            shadowed(module, _trainer=_Spy(self._trainer, self._trainer_reads)),
            shadowed(self._step, arguments=watched),
        ):
            yield
        self._unrepeatable += self._side_effects() != before

    def _side_effects(self) -> list[Any]:
        state: list[Any] = [random.getstate(), repr(np.random.get_state(legacy=False))]
        _describe(self._trainer.lightning_module, state, _DEPTH, set())
        return state


def _describe(value: Any, key: list[Any], depth: int, seen: set[int]) -> None:
    if type(value) in _SCALARS:
        key.append(value if value == value else "nan")
    elif issubclass(type(value), Tensor):
        # A graph reads a GPU tensor's memory afresh, but takes a CPU tensor's value once.
        key += (
            [None]
            if is_mapped(value)
            else [value.data_ptr(), value.requires_grad, replay.can_record(value) or version(value)]
        )
    elif isinstance(value, np.ndarray | np.generic):
        key.append(value.tobytes() if value.size <= _LONG else id(value))
    elif id(value) in seen or isinstance(value, Metric):  # a metric does nothing inside a step
        return
    elif isinstance(value, nn.Module):
        seen.add(id(value))
        key.append(id(value))
        for name, item in vars(value).items():
            if name not in _SKIPPED:
                _describe(item, key, _DEPTH, seen)
    elif isinstance(value, dict | list | tuple):
        key.append(len(value))
        for item in (value.values() if isinstance(value, dict) else value) if depth and len(value) <= _LONG else ():
            _describe(item, key, depth - 1, seen)
    elif callable(value) or not hasattr(value, "__dict__"):
        key.append(getattr(value, "__code__", type(value)))
    else:
        seen.add(id(value))
        _describe(vars(value), key, depth, seen)
