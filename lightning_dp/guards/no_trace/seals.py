"""Keeps a large attribute out of a snapshot until the step reads it. What the step never reads, it cannot change.

So a table or a vocabulary that sits beside the model costs a step nothing, whatever its size.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from lightning_dp.engine.branches import Lazy

_IMMUTABLE_TYPE = 1 << 8


class Seal(Lazy):
    """Takes a value's place in its owner's `__dict__`, and calls `on_open` when the value is first asked for."""

    __slots__ = ("_on_open", "content", "is_open", "name", "owner")

    def __init__(self, owner: Any, name: str, on_open: Callable[["Seal"], None]) -> None:
        self.owner, self.name, self._on_open = owner, name, on_open
        self.content, self.is_open = None, False

    def _value(self) -> Any:
        if not self.is_open:
            self.is_open = True
            self._on_open(self)
        return self.content

    def __setitem__(self, key: Any, item: Any) -> None:
        self._value()[key] = item

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value().__reduce_ex__(protocol)

    def apply(self) -> None:
        attributes, kind = vars(self.owner), type(self.owner)
        if self.name in attributes:
            self.content, attributes[self.name] = attributes[self.name], self
            if self.name not in vars(kind):
                setattr(kind, self.name, _opener(self.name))

    def remove(self) -> None:
        attributes, kind = vars(self.owner), type(self.owner)
        if attributes.get(self.name) is self:
            attributes[self.name] = self.content
        if type(vars(kind).get(self.name)) is Opener:
            delattr(kind, self.name)


def can_seal(owner: Any, name: str) -> bool:
    """Its class must accept an `Opener`, and have nothing of that name which the opener would hide."""
    kind = type(owner)
    is_free = all(type(vars(base).get(name, _opener(name))) is Opener for base in kind.__mro__)
    return is_free and not kind.__flags__ & _IMMUTABLE_TYPE


def unsealed(value: Any) -> Any:
    return value._value() if type(value) is Seal else value


class Opener:
    """Gives code the value itself, so that only a look into `__dict__` ever meets the seal."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or self._name not in vars(instance):
            raise AttributeError(self._name)
        return unsealed(vars(instance)[self._name])

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]


_opener = cache(Opener)
