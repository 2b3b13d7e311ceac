"""Keeps training data out of the model: out of its buffers, its weights and its plain Python attributes.

Every pass of a step starts from the same state, so no example reaches another through it. When the step ends, each
write is applied once, with a placeholder for anything that may have come from data.
"""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.branches import PerExample
from lightning_dp.gradients.examples import flatten
from lightning_dp.gradients.torch_internals import is_mapped, version
from lightning_dp.gradients.withheld import Withheld, withhold

_ABSENT = object()
_PLAIN = {bool, int, float, str, type(None)}
_NOT_STATE = {*vars(nn.Module()), "_trainer", "_fabric"}
_CONTAINERS = (dict, list, deque, set)
_DEPTH = 3
# A longer container is only watched for growth, so that a vocabulary or a dataset costs nothing per step.
_LONG = 1024
_LARGE_ARRAY = 1 << 16
# One record runs at most twice before the first step ends, so it cannot make this many writes by itself.
_SEVERAL = 3


@dataclass
class _Write:
    """`container[key] = value`, or, with no key, `container.extend(value)`."""

    container: Any
    #: The attribute or key under which the container was found, or for a module's own attributes its position.
    label: Hashable
    key: Any
    value: Any
    before: Any = _ABSENT

    @property
    def place(self) -> Hashable:
        """The same from step to step, even if the container is replaced."""
        return self.label, self.key

    @property
    def slot(self) -> Hashable:
        return id(self.container), self.key

    @property
    def is_attribute(self) -> bool:
        return isinstance(self.label, int)


class StateGuard:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._placeholders: dict[Hashable, _Write] = {}
        #: Tensors that the step is known to change with no help from data, such as a spectral norm's.
        self._evolving: set[Tensor] = set()
        #: The places that every pass wrote to, up to the first step that was kept.
        self._usual: set[Hashable] | None = None
        #: Writes in that time to attributes that are numbers. `correct += 0` changes nothing, so not all passes show.
        self._totals: dict[Hashable, list[_Write]] = defaultdict(list)
        self._is_settled = False
        self.has_written = False
        #: Whether a write was made after Python code had seen data, so that even a counter had to be withheld.
        self.has_written_after_reading = False
        #: The attributes that have been given placeholders.
        self.withheld_names: set[str] = set()

    def modules(self) -> list[nn.Module]:
        """The model's modules, with any that it keeps in plain lists, dicts or helper objects."""
        self._watch_model()
        return list(self._modules.values())

    def begin_step(self) -> None:
        # Inside a step, attributes have their last public value. A cache is then rebuilt rather than read as NaN.
        self._placeholders = {slot: w for slot, w in self._placeholders.items() if w.container.get(w.key) is w.value}
        for write in self._placeholders.values():
            _assign(write.container, write.key, write.before)
        self._kept: dict[Hashable, _Write] = {}
        self._kept_values: dict[Tensor, Tensor] = {}
        self._watch_model()
        self._values = {tensor: tensor.detach().clone() for tensor in self._evolving}
        self._has_read = False

    def data_was_read(self) -> None:
        """From now on, data can be written through plain Python values, so keep copies to compare with."""
        self._has_read = True
        self.copy_values(largest_weight=math.inf)

    def copy_values(self, largest_weight: float) -> None:
        """Of every tensor but the weights with more numbers than this."""
        for tensor in self._tensors:
            if tensor not in self._values and (
                not isinstance(tensor, nn.Parameter) or tensor.numel() <= largest_weight
            ):
                self._values[tensor] = tensor.detach().clone()

    def end_pass(self, completed: bool = True) -> None:
        """Undo what the pass wrote, and remember it for `end_step`. Refuses data in a buffer or a weight."""
        writes = list(self._undo_containers())
        values = dict(self._undo_tensors())
        for array, before in self._arrays:
            np.copyto(array, before)
        self.has_written |= bool(writes or values)
        self.has_written_after_reading |= self._has_read and bool(writes or values)
        for write in writes:
            if any(write.container is registry for registry in self._registered) and self._may_hold_data(write.value):
                raise self._refusal(write.before, write.key)
        for tensor in values if self._has_read else ():
            if any(tensor is value for registry in self._registered for value in registry.values()):
                raise self._refusal(tensor, "")
            writes += self._holders(tensor)
        self._kept_values = {} if self._has_read else values
        self._evolving.update(self._kept_values)
        if not completed:  # it is run again, if the step goes on
            return
        self._kept.update((write.slot, write) for write in writes)
        if not self._is_settled and (writes or self._has_read):
            self._learn_habits(writes)

    def end_step(self, keep: bool) -> None:
        """Apply each write once, unless `keep` is false."""
        writes, values = (list(self._kept.values()), self._kept_values) if keep else ([], {})
        self._kept, self._kept_values, self._values = {}, {}, {}
        self._is_settled |= keep
        if keep and self._has_read:
            # Data can also choose where to write, as in `counts[label] += 1`, so keep to the step's habits.
            totals = [seen[0] for seen in self._totals.values() if len(seen) >= _SEVERAL]
            writes = [write for write in writes if write.place in (self._usual or ())]
            writes += [replace(total, before=total.container.get(total.key)) for total in totals]
        for write in self._placeholders.values():
            _assign(write.container, write.key, write.value)
        for write in writes:
            self._apply(write)
        for tensor, value in values.items():
            tensor.detach().copy_(value)

    def _holders(self, tensor: Tensor) -> list[_Write]:
        """A running total that is added to in place needs a placeholder just as one that is assigned."""
        dicts = [(container, label) for container, label, _ in self._containers.values() if isinstance(container, dict)]
        return [
            _Write(d, label, key, tensor, tensor) for d, label in dicts for key, item in d.items() if item is tensor
        ]

    def _learn_habits(self, writes: list[_Write]) -> None:
        places = {write.place for write in writes}
        self._usual = places if self._usual is None else self._usual & places
        for write in writes:
            if self._has_read and write.is_attribute and type(write.before) in (int, float):
                self._totals[write.slot].append(write)

    def _apply(self, write: _Write) -> None:
        if private := self._may_hold_data(write.value):
            write.value = withhold(write.value)
            self.withheld_names.add(str(write.key if write.is_attribute else write.label))
        if write.key is _ABSENT:
            write.container.extend(write.value)
        else:
            _assign(write.container, write.key, write.value)
            if private:
                self._placeholders[write.slot] = write

    def _watch_model(self) -> None:
        self._modules: dict[int, nn.Module] = {}
        self._containers: dict[int, tuple[Any, Hashable, Any]] = {}
        self._tensors: dict[Tensor, int] = {}
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._registered: list[dict[str, Any]] = []
        self._watch_module(self._model)

    def _watch_module(self, module: nn.Module) -> None:
        if id(module) in self._modules:
            return
        position = len(self._modules)
        self._modules[id(module)] = module
        self._watch(vars(module), position, _DEPTH)
        for registry in (module._buffers, module._parameters):
            if registry or module is self._model:
                self._registered.append(registry)
                self._watch(registry, position, 1)
        for child in module._modules.values():
            if child is not None:
                self._watch_module(child)

    def _watch(self, value: Any, label: Hashable, depth: int) -> None:
        if isinstance(value, _CONTAINERS):
            if id(value) not in self._containers:
                self._watch_container(value, label, depth)
        elif isinstance(value, Tensor):
            if type(value) is not Withheld and value.layout is torch.strided:
                self._tensors[value] = version(value)
        elif isinstance(value, tuple):
            for index, item in enumerate(value) if depth and len(value) <= _LONG else ():
                if type(item) not in _PLAIN:
                    self._watch(item, f"{label}[{index}]", depth - 1)
        elif isinstance(value, nn.Module):
            self._watch_module(value)
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGE_ARRAY and value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif depth and type(value).__dictoffset__ and not _is_foreign(value):
            self._watch(vars(value), label, depth)  # a helper such as a running average

    def _watch_container(self, container: Any, label: Hashable, depth: int) -> None:
        short = len(container) <= _LONG
        # A set has no end to take additions from, and a full deque does not grow.
        copied = short or not isinstance(container, (list, dict))
        self._containers[id(container)] = container, label, container.copy() if copied else len(container)
        if not (container and short and depth):
            return
        if isinstance(container, dict):
            for key in container.keys() - _NOT_STATE:
                if type(container[key]) not in _PLAIN:
                    self._watch(container[key], str(key), depth - 1)
        else:
            for item in container:
                if type(item) not in _PLAIN and type(item) is not Withheld:
                    self._watch(item, f"{label}[]", depth - 1)

    def _undo_containers(self) -> Iterator[_Write]:
        for container, label, before in self._containers.values():
            if isinstance(before, int):
                pop = container.popitem if isinstance(container, dict) else container.pop
                added = [pop() for _ in range(len(container) - before)][::-1]
                if added and isinstance(container, list):
                    yield _Write(container, label, _ABSENT, added)
            elif isinstance(container, dict):
                if not _same_items(container.values(), before.values()):
                    for key in [*container, *(before.keys() - container.keys())]:
                        if (now := container.get(key, _ABSENT)) is not (old := before.get(key, _ABSENT)):
                            _assign(container, key, old)
                            yield _Write(container, label, key, now, old)
            elif isinstance(container, set):
                container &= before
                container |= before
            elif not _same_items(container, before):
                added = list(container)[len(before) :]
                container.clear()
                container.extend(before)
                yield _Write(container, label, _ABSENT, added)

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
    home = type(value).__module__.partition(".")[0]
    return home in ("lightning", "logging", "builtins", "functools", "torch", "threading")


def _same_items(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.shape == copy.shape and (torch.equal(tensor, copy) or torch.allclose(tensor, copy, 0, 0, True))


def _assign(container: dict, key: Any, value: Any) -> None:
    if value is _ABSENT:
        container.pop(key, None)
    else:
        container[key] = value
