"""Keeps training data out of the model: out of its buffers, its weights and its plain Python attributes.

Every pass of a step starts from the same state, so no example reaches another through it. When the step ends, the
last pass's writes are applied once, with a placeholder for anything that may have come from data.
"""

import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.branches import PerExample
from lightning_dp.gradients.examples import flatten
from lightning_dp.gradients.torch_internals import is_mapped, version
from lightning_dp.gradients.withheld import Withheld, withhold

_ABSENT = object()
_PLAIN = {bool, int, float, str, type(None), tuple}
_NOT_STATE = {*vars(nn.Module()), "_trainer", "_fabric"}
_DEPTH = 3
# A longer container is only watched for growth, so that a vocabulary or a dataset costs nothing per step.
_LONG = 1024


@dataclass
class _Write:
    """`container[key] = value`, or, with no key, `container.extend(value)`."""

    container: Any
    key: Any
    value: Any
    before: Any = _ABSENT


class StateGuard:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._placeholders: list[_Write] = []
        #: Tensors that the step is known to change with no help from data, such as a spectral norm's.
        self._evolving: set[Tensor] = set()
        self.has_written = False

    def begin_step(self) -> None:
        # Inside a step, attributes have their last public value. A cache is then rebuilt rather than read as NaN.
        for write in self._placeholders:
            if write.container.get(write.key) is write.value:
                _assign(write.container, write.key, write.before)
        self._placeholders, self._kept, self._kept_values = [], [], {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[Tensor, int] = {}
        self._registered: list[dict[str, Any]] = []
        for module in self._model.modules():
            self._watch(vars(module), _DEPTH)
            for registry in (module._buffers, module._parameters):
                if registry or module is self._model:
                    self._registered.append(registry)
                    self._watch(registry, 1)
        self._values = {tensor: tensor.detach().clone() for tensor in self._evolving}
        self._has_read = False

    def data_was_read(self, include_weights: bool = False) -> None:
        """From now on, data can be written through plain Python values, so keep copies to compare with."""
        self._has_read = True
        self.copy_values(include_weights)

    def copy_values(self, include_weights: bool) -> None:
        for tensor in self._tensors:
            if tensor not in self._values and (include_weights or not isinstance(tensor, nn.Parameter)):
                self._values[tensor] = tensor.detach().clone()

    def end_pass(self) -> None:
        """Undo what the pass wrote, and remember it for `end_step`. Refuses data in a buffer or a weight."""
        self._kept = list(self._undo_containers())
        self._kept_values = dict(self._undo_tensors())
        self.has_written |= bool(self._kept or self._kept_values)
        for write in self._kept:
            if any(write.container is registry for registry in self._registered) and self._may_hold_data(write.value):
                self._kept = []
                raise self._refusal(write.before, write.key)
        if self._has_read:
            changed, self._kept_values = self._kept_values, {}
            for tensor in changed:
                if any(tensor is value for registry in self._registered for value in registry.values()):
                    raise self._refusal(tensor, "")
        self._evolving.update(self._kept_values)

    def end_step(self, keep: bool) -> None:
        """Apply the last pass's writes, unless `keep` is false."""
        for write in self._kept if keep else ():
            if private := self._may_hold_data(write.value):
                write.value = withhold(write.value)
            if write.key is _ABSENT:
                write.container.extend(write.value)
            else:
                _assign(write.container, write.key, write.value)
                self._placeholders += [write] if private else []
        for tensor, value in self._kept_values.items() if keep else ():
            tensor.detach().copy_(value)
        self._kept, self._kept_values, self._values = [], {}, {}

    def _watch(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if not isinstance(value, Withheld) and value.layout is torch.strided:
                self._tensors[value] = version(value)
        elif isinstance(value, dict | list | deque | set):
            if id(value) in self._containers:
                return
            short = len(value) <= _LONG
            self._containers[id(value)] = value, value.copy() if short else len(value)
            if short and depth:
                for item in [value[k] for k in value.keys() - _NOT_STATE] if isinstance(value, dict) else value:
                    if type(item) not in _PLAIN:
                        self._watch(item, depth - 1)
        elif depth and not callable(value) and type(value).__dictoffset__ and not _is_foreign(value):
            self._watch(vars(value), depth)  # a helper such as a running average

    def _undo_containers(self) -> Iterator[_Write]:
        for container, before in self._containers.values():
            if isinstance(before, int):
                pop = container.popitem if isinstance(container, dict) else container.pop
                added = [pop() for _ in range(len(container) - before)][::-1]
                if added and isinstance(container, list | deque):
                    yield _Write(container, _ABSENT, added)
            elif isinstance(container, dict):
                if not _same_items(container.values(), before.values()):
                    for key in [*container, *(before.keys() - container.keys())]:
                        if (now := container.get(key, _ABSENT)) is not (old := before.get(key, _ABSENT)):
                            _assign(container, key, old)
                            yield _Write(container, key, now, old)
            elif not _same_items(container, before):
                added = list(container)[len(before) :]
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(before)
                if not isinstance(container, set):
                    yield _Write(container, _ABSENT, added)

    def _undo_tensors(self) -> Iterator[tuple[Tensor, Tensor]]:
        for tensor, before in self._tensors.items():
            bumped, copy = version(tensor) != before, self._values.get(tensor)
            if copy is None:
                if bumped:
                    yield tensor, tensor.detach().clone()
            elif not _equal(tensor, copy):  # by value: a write through `.data` leaves the version as it was
                yield tensor, tensor.detach().clone()
                tensor.data = tensor.data.copy_(copy) if tensor.shape == copy.shape else copy.clone()
            self._tensors[tensor] = version(tensor)

    def _may_hold_data(self, value: Any) -> bool:
        leaves: list[Any] = []
        flatten(value, leaves)
        if value is _ABSENT or all(type(leaf) is not PerExample and isinstance(leaf, Withheld) for leaf in leaves):
            return False
        return self._has_read or not all(map(_is_public, leaves))

    def _refusal(self, tensor: Any, fallback: str) -> PrivacyError:
        named = (*self._model.named_buffers(), *self._model.named_parameters())
        name = next((name for name, candidate in named if candidate is tensor), fallback)
        return PrivacyError(
            f"`training_step` writes to `{name}`, which would record private data without noise. Stop updating it in "
            "training: `lightning_dp.fix_model(model)` does that for normalisation layers, and "
            "`lightning_dp.private_mean` estimates a statistic privately."
        )


def _is_public(leaf: Any) -> bool:
    """While no data has been read into Python, only mapped values hold any. Other objects could hide one."""
    if type(leaf) is PerExample:
        return False
    return not is_mapped(leaf) if isinstance(leaf, Tensor) else type(leaf) in _PLAIN or not hasattr(leaf, "__dict__")


def _is_foreign(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("lightning", "logging", "builtins", "torch", "threading")


def _same_items(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.shape == copy.shape and (torch.equal(tensor, copy) or torch.allclose(tensor, copy, 0, 0, True))


def _assign(container: dict, key: Any, value: Any) -> None:
    if value is _ABSENT:
        container.pop(key, None)
    else:
        container[key] = value
