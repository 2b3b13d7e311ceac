"""Each kind of mutable Python object, with a way to tell whether it has changed and to put it back."""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from lightning_dp.engine.trees import filled_slots, leaves_of, map_leaves
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_trace.seals import Opener

#: The value of a key that is not there.
ABSENT: Any = object()
# A window that slides, such as a full deque, is recognised if it moved by at most this many items.
_SLIDES = 8


class Write(NamedTuple):
    """One change. `owner` and `key` say where, so that two passes can be compared."""

    holder: "Holder"
    owner: Any
    key: Hashable
    before: Any
    after: Any

    @property
    def place(self) -> Hashable:
        return id(self.owner), self.key

    @property
    def name(self) -> str:
        """For messages. A dict's key is left out, since it could be data."""
        return str(self.key) if self.holder.has_attributes else self.holder.label


class Holder(ABC):
    """Watches `target`, which was found under the attribute `label`."""

    #: Live collections that change whenever the target does, so that many holders can be checked at once.
    views: tuple[Collection[Any], ...] = ()
    has_attributes = False

    def __init__(self, target: Any, label: str) -> None:
        self.target, self.label = target, label
        self.save()

    def save(self) -> None:
        self.saved = self.read()

    def has_changed(self) -> bool:
        return not are_identical(self.read(), self.saved)

    def children(self) -> Iterable[tuple[str, Any]]:
        """What the target holds, each with the nearest attribute's name."""
        return ((self.label, value) for value in self.saved)

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def restore(self) -> None: ...

    @abstractmethod
    def writes(self) -> Iterator[Write]: ...

    def assign(self, write: Write, value: Any) -> None:
        """Put another value where `write` put one. By default, only the old value can be."""
        self.restore()

    def get(self, key: Any) -> Any:
        return ABSENT

    def holds(self, key: Any, value: Any) -> bool:
        return self.get(key) is value


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Fields(Holder):
    """Values under keys. `saved` is the keys, followed by the values."""

    @abstractmethod
    def fields(self) -> Any: ...

    @abstractmethod
    def put(self, key: Any, value: Any) -> None: ...

    def read(self) -> list[Any]:
        fields = self.fields()
        return [*fields, *fields.values()]

    def children(self) -> Iterable[tuple[str, Any]]:
        if self.has_attributes:
            return ((str(key), value) for key, value in _paired(self.saved).items())
        return super().children()

    def writes(self) -> Iterator[Write]:
        old, new = _paired(self.saved), _paired(self.read())
        for key in [*new, *(key for key in old if key not in new)]:
            if (before := old.get(key, ABSENT)) is not (after := new.get(key, ABSENT)):
                yield Write(self, self.target, key, before, after)

    def restore(self) -> None:
        for write in list(self.writes()):
            self.put(write.key, write.before)

    def assign(self, write: Write, value: Any) -> None:
        self.put(write.key, value)

    def get(self, key: Any) -> Any:
        return self.fields().get(key, ABSENT)


def _paired(contents: list[Any]) -> dict[Any, Any]:
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))


class DictHolder(Fields):
    """A dict, or with an `instance` its attributes. A subclass's own methods are bypassed."""

    def __init__(self, target: dict, label: str, instance: Any = None) -> None:
        self.instance, self.has_attributes = instance, instance is not None
        self._base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        self.views = self._base.keys(target), dict.values(target)
        super().__init__(target, label)

    def fields(self) -> dict:
        return dict(self._base.items(self.target))

    def get(self, key: Any) -> Any:
        return dict.get(self.target, key, ABSENT)

    def read(self) -> list[Any]:
        return [*self._base.keys(self.target), *self._base.values(self.target)]

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            self._base.pop(self.target, key, None)
        else:
            self._base.__setitem__(self.target, key, value)

    def restore(self) -> None:
        super().restore()
        if self.has_changed():  # The order of the keys can hold data too.
            self._base.clear(self.target)
            for key, value in _paired(self.saved).items():
                self.put(key, value)


class ClassAttributes(Fields):
    """The attributes of a class itself."""

    has_attributes = True

    def __init__(self, target: type, label: str) -> None:
        self.views = (vars(target).values(),)
        super().__init__(target, label)

    def fields(self) -> Any:
        return {name: value for name, value in vars(self.target).items() if type(value) is not Opener}

    def children(self) -> Iterable[tuple[str, Any]]:
        attributes = super().children()
        return ((name, v) for name, v in attributes if not name.startswith("__") and not hasattr(type(v), "__get__"))

    def put(self, key: str, value: Any) -> None:
        if value is ABSENT:
            delattr(self.target, key)
        else:
            setattr(self.target, key, value)


class Slots(Fields):
    """The `__slots__` of an instance."""

    def fields(self) -> dict:
        return filled_slots(self.target)

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            key.__delete__(self.target)
        else:
            key.__set__(self.target, value)

    def children(self) -> Iterable[tuple[str, Any]]:
        return ((slot.__name__, value) for slot, value in _paired(self.saved).items())


class ClosureHolder(Fields):
    """A variable of a closure."""

    target: CellType

    def fields(self) -> dict:
        with contextlib.suppress(ValueError):  # It is empty.
            return {self.label: self.target.cell_contents}
        return {}

    def put(self, key: str, value: Any) -> None:
        if value is ABSENT:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value


class ListHolder(Holder):
    """A list or a deque. An appended item's key counts from the end, so it is the same at any length."""

    def __init__(self, target: list | deque, label: str) -> None:
        self._base: Any = list if isinstance(target, list) else deque
        self.views = (target,) if type(target) is self._base else ()
        super().__init__(target, label)

    def read(self) -> list[Any]:
        return list(self._base.__iter__(self.target))

    def restore(self) -> None:
        self._base.clear(self.target)
        self._base.extend(self.target, self.saved)

    def writes(self) -> Iterator[Write]:
        old, new = self.saved, self.read()
        for dropped in range(min(_SLIDES, max(1, len(old)))):
            if are_identical(new[: len(old) - dropped], old[dropped:]):
                for index in range(len(old) - dropped - len(new), 0):
                    yield Write(self, self.target, index, ABSENT, new[index])
                return
        for index, after in enumerate(new):
            if after is not (before := old[index] if index < len(old) else ABSENT):
                yield Write(self, self.target, index, before, after)

    def assign(self, write: Write, value: Any) -> None:
        self._base.__setitem__(self.target, write.key, value)

    def get(self, key: Any) -> Any:
        return self._base.__getitem__(self.target, key) if key < self._base.__len__(self.target) else ABSENT


class SetHolder(Holder):
    """A set."""

    def __init__(self, target: set, label: str) -> None:
        self.views = (target,) if type(target) is set else ()
        super().__init__(target, label)

    def read(self) -> list[Any]:
        return list(set.__iter__(self.target))

    def restore(self) -> None:
        set.clear(self.target)
        set.update(self.target, self.saved)
        self.save()  # The order may be another now.

    def writes(self) -> Iterator[Write]:
        yield Write(self, self.target, None, ABSENT, set.symmetric_difference(self.target, self.saved))


class Property(Holder):
    """One attribute that Python or torch keeps for each of many objects, such as `__class__`."""

    def __init__(self, targets: list[Any], name: str) -> None:
        self._get: Any = type if name == "__class__" else operator.attrgetter(name)
        super().__init__(targets, name)

    def read(self) -> list[Any]:
        return list(map(self._get, self.target))

    def writes(self) -> Iterator[Write]:
        for owner, before, after in zip(self.target, self.saved, self.read(), strict=True):
            if before is not after:
                yield Write(self, owner, self.label, before, after)

    def restore(self) -> None:
        for write in list(self.writes()):
            self.assign(write, None)

    def assign(self, write: Write, value: Any) -> None:
        object.__setattr__(write.owner, self.label, write.before)


class Contents(Holder):
    """An object that is written to in place, and compared by value."""

    def has_changed(self) -> bool:
        return self.read() != self.saved

    def children(self) -> Iterable[tuple[str, Any]]:
        return ()

    def writes(self) -> Iterator[Write]:
        yield Write(self, self.target, None, self.saved, self.read())


class Array(Contents):
    """Compared bit for bit, since a NaN is unequal to itself and the sign of a zero can hold data."""

    def save(self) -> None:
        self._copy = np.array(self.target)
        self.saved = _bits(self._copy)

    def read(self) -> np.ndarray:
        return _bits(self.target).copy()

    def has_changed(self) -> bool:
        return not np.array_equal(_bits(self.target), self.saved)

    def children(self) -> Iterable[tuple[str, Any]]:
        return ((self.label, item) for item in self._copy.flat) if self._copy.dtype == object else ()

    def restore(self) -> None:
        if self.target.shape != self._copy.shape:
            raise cannot_undo(self.label)
        np.copyto(self.target, self._copy)


def _bits(array: np.ndarray) -> np.ndarray:
    array = np.ascontiguousarray(array).reshape(-1)
    return np.frombuffer(array.tobytes(), np.uint8) if array.dtype.hasobject else array.view(np.uint8)


class Buffer(Contents):
    """A `bytearray` or an `array.array`."""

    def read(self) -> Any:
        return self.target[:]

    def has_changed(self) -> bool:
        return bytes(self.target) != bytes(self.saved)

    def restore(self) -> None:
        self.target[:] = self.saved


class DataFrameHolder(Contents):
    """A pandas DataFrame or Series, whose insides change when it is only read."""

    def read(self) -> Any:
        return self.target.copy(deep=True)

    def has_changed(self) -> bool:
        return not self.target.equals(self.saved)

    def restore(self) -> None:
        type(self.target).__init__(self.target, self.saved.copy(deep=True))


class Pickled(Contents):
    """A compiled object that shows its state to `pickle` only, such as a random generator or an iterator."""

    def read(self) -> Any:
        return map_leaves(lambda leaf: leaf, self.target.__reduce_ex__(2)[1:3])

    def has_changed(self) -> bool:
        now, before = leaves_of(self.read()), leaves_of(self.saved)
        return len(now) != len(before) or not all(map(_are_equal, now, before))

    def children(self) -> Iterable[tuple[str, Any]]:
        return ((self.label, leaf) for leaf in leaves_of(self.saved) if isinstance(leaf, Iterator))

    def restore(self) -> None:
        if len(self.saved) > 1 and hasattr(self.target, "__setstate__"):
            self.target.__setstate__(self.saved[1])
        if self.has_changed():
            raise cannot_undo(self.label)


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or (first == second if type(first) is range else np.array_equal(first, second))


def cannot_undo(name: str) -> PrivacyError:
    return PrivacyError(
        f"`training_step` changes `{name}` in a way that cannot be undone, so it could record private data. Keep that "
        "state in a number, a list or a tensor, or change it in `on_train_batch_end`."
    )
