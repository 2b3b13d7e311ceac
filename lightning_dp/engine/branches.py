"""What happens when Python code looks at a value that may differ between examples.

If all examples agree, the code goes on. If not, each answer gets a pass of its own.
"""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from numbers import Number
from types import FunctionType
from typing import Any

import torch

from lightning_dp.engine.tape import Unmappable

# A replay costs a full pass for each answer; beyond this many, one example at a time is quicker.
_MOST_REPLAYS = 4
# Code tests these with `is`, or calls them, and no stand-in could follow that.
_SINGLETONS = (bool, Enum, type, FunctionType, torch.dtype, torch.device, torch.layout)
_HASHABLE = (str, bytes, Number, os.PathLike, *_SINGLETONS)


class Divergence(BaseException):
    """Start again, separately for each group of rows."""

    def __init__(self, groups: list[list[int]]) -> None:
        self.groups = groups


class Randomness:
    """The state of torch's generators at one moment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)]

    def was_used(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)


class Branches:
    """Follows one path through user code for the `rows` that take it."""

    def __init__(self, rows: Sequence[int], randomness: Randomness | None, on_read: Callable[[], None]) -> None:
        self.rows = rows
        self.postponed: list[int] = []
        self.was_read = False
        self._randomness = randomness
        self._on_read = on_read

    def agree(self, answers: Sequence[Any] | dict[int, Hashable]) -> int:
        """Return a row whose answer holds for all of `rows`, after setting aside those for which it does not."""
        self.was_read = True
        self._on_read()
        if self._randomness is None:
            raise Unmappable("it looks at values of the batch")
        alike = defaultdict(list)
        for row in self.rows:
            alike[answers[row]].append(row)
        groups = sorted(alike.values(), key=len, reverse=True)
        if len(groups) > 1:
            if not self._randomness.was_used():
                raise Divergence(groups)
            # The answers may depend on dropout. Drawing it again would make an example's chances depend on its
            # companions, so the others ride along unused, and are replayed with the same random numbers.
            if len(groups) > _MOST_REPLAYS:
                raise Unmappable("it turns values into Python numbers or shapes that differ for most examples")
            self.rows = groups[0]
            self.postponed += [row for group in groups[1:] for row in group]
        return self.rows[0]


class Lazy:
    """Acts as the value that `_value` gives, which is not asked for until code looks at it."""

    __slots__ = ()

    def _value(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value())


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._value(), *args)


# Any other use raises a TypeError, after which the step takes a slower route with the real value.
for _function in (bool, int, float, str, repr, format, hash, len, iter):
    setattr(Lazy, f"__{_function.__name__}__", _forward(_function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index", "getitem", "contains", "add", "mul", "mod"):
    setattr(Lazy, f"__{_name}__", _forward(getattr(operator, _name)))


class PerExample(Lazy):
    """Stands for a string or another Python value of the batch."""

    __slots__ = ("_branches", "_values")

    def __init__(self, values: list[Any], branches: Branches) -> None:
        self._values, self._branches = values, branches

    @classmethod
    def of(cls, values: list[Any], branches: Branches) -> Any:
        stand_in = cls(values, branches)
        is_constant = len(values) > 1 and not isinstance(values[0], _HASHABLE) and stand_in._is_one_object()
        return stand_in._value() if is_constant or any(isinstance(value, _SINGLETONS) for value in values) else stand_in

    def _is_one_object(self) -> bool:
        """Such as the column names that every batch carries. A tensor of its own class has to be copied."""
        return all(value is self._values[0] for value in self._values) and not isinstance(self._values[0], torch.Tensor)

    def _value(self) -> Any:
        if len(self._values) > 1 and self._is_one_object():
            return self._values[self._branches.agree([None] * len(self._values))]
        if not all(isinstance(value, _HASHABLE) for value in self._values):
            raise Unmappable(f"the batch holds a `{type(self._values[0]).__name__}`, where tensors would do")
        return self._values[self._branches.agree([(type(value), value) for value in self._values])]
