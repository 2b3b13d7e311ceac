"""The Python values that a step depends on, so that `compile=True` never replays a stale one."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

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
        self._device_type = trainer.strategy.root_device.type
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
            _describe(value, key, _DEPTH, set(), self._device_type)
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
        _describe(self._trainer.lightning_module, state, _DEPTH, set(), self._device_type)
        return state


def _describe(value: Any, key: list[Any], depth: int, seen: set[int], device_type: str) -> None:
    if type(value) in _SCALARS:
        key.append(value if value == value else "nan")
    elif issubclass(type(value), Tensor):
        key.append(_tensor_state(value, device_type))
    elif isinstance(value, np.ndarray | np.generic):
        key.append(value.tobytes() if value.size <= _LONG else id(value))
    elif id(value) in seen or isinstance(value, Metric):  # a metric does nothing inside a step
        return
    elif isinstance(value, nn.Module):
        seen.add(id(value))
        key.append(id(value))
        for name, item in vars(value).items():
            if name not in _SKIPPED:
                _describe(item, key, _DEPTH, seen, device_type)
    elif isinstance(value, dict | list | tuple):
        key.append(len(value))
        for item in (value.values() if isinstance(value, dict) else value) if depth and len(value) <= _LONG else ():
            _describe(item, key, depth - 1, seen, device_type)
    elif callable(value) or not hasattr(value, "__dict__"):
        key.append(getattr(value, "__code__", type(value)))
    else:
        seen.add(id(value))
        _describe(vars(value), key, depth, seen, device_type)


def _tensor_state(tensor: Tensor, device_type: str) -> Any:
    if is_mapped(tensor):
        return None
    place = (tensor.data_ptr(), tensor.stride()) if tensor.layout is torch.strided else id(tensor)
    # A graph reads its own device's memory afresh, but takes any other tensor's value once.
    return place, tensor.shape, tensor.requires_grad, tensor.device.type == device_type or version(tensor)
