"""Describes Python values, and all that can be reached from them, so that `==` tells whether any has changed."""

import contextlib
import io
import logging
import pickle
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from enum import Enum
from functools import cache, partial
from numbers import Number
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_dp._compat.lightning_internals import MODULE_RECORDS
from lightning_dp._compat.torch_internals import FORWARD_HOOKS, MODULE_REGISTRIES, is_mapped, version
from lightning_dp.engine.interpreter import collector_paused
from lightning_dp.guards.no_trace.reach import SCALARS, fixed_parts, is_table
from lightning_dp.guards.no_trace.seals import Seal

# What torch and Lightning keep on a module, apart from the parts that decide its output.
_SKIPPED = MODULE_RECORDS | (vars(nn.Module()).keys() - {"training", *MODULE_REGISTRIES, *FORWARD_HOOKS})
# What a step reads of the Trainer is watched by itself. The others give a step nothing.
_OPAQUE = (Trainer, Strategy, Logger, logging.Logger, io.IOBase, Metric)
# Compiled code from anywhere else is taken to read the world outside.
_ONLY_COMPUTE = {"builtins", "torch", "numpy", "math", "cmath", "itertools", "collections", "re", "sys"}
_ONLY_COMPUTE |= {"_operator", "_functools", "_collections", "_abc", "_contextvars", "_thread", "_random", "_warnings"}
_INSTALLED = tuple(sysconfig.get_path(place) for place in ("stdlib", "purelib", "platlib"))
_FRAMEWORKS = {"torch", "lightning", "numpy", *sys.stdlib_module_names}


class CodeReads:
    """The names that running code can read, and the global variables among them."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        #: The Trainer's properties that were called.
        self.of_trainer: set[str] = set()
        self._scopes: dict[CodeType, dict[str, Any]] = {}
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        #: Whether it has called compiled code that could bring in a value from outside, such as a file or the clock.
        self.reaches_outside = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        called: dict[CodeType, dict[str, Any]] = {}

        def note(frame: FrameType, event: str, function: Any) -> None:
            called[frame.f_code] = frame.f_globals
            if event == "c_call" and not _only_computes(function) and _is_called_by_the_step(frame):
                self.reaches_outside = True

        before = sys.getprofile()
        with collector_paused():  # A collection runs callbacks and finalizers, which are not the step's code.
            sys.setprofile(note)
            try:
                yield
            finally:
                sys.setprofile(before)
        for code in called.keys() - self._scopes.keys():
            self._add(code, called[code])

    def global_values(self) -> list[Any]:
        return [scope.get(name) for (_, name), scope in self._globals.items()]

    def _add(self, code: CodeType, scope: dict[str, Any]) -> None:
        self._scopes[code] = scope
        if getattr(getattr(vars(Trainer).get(code.co_name), "fget", None), "__code__", None) is code:
            self.of_trainer.add(code.co_name)
        module = scope.get("__name__", "")
        if module.partition(".")[0] in _FRAMEWORKS or _is_ours(module):
            return
        self.names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        for name in scope.keys() & code.co_names:
            # A library's other globals are registries and caches, which change with no effect on its results.
            if _is_users(module) or type(scope[name]) in SCALARS:
                self._globals[id(scope), name] = scope


def _only_computes(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    kind = owner if isinstance(owner, type) else type(owner)
    # The last to define it, since a subclass's method may have called this one through `super`.
    defining = next((base for base in reversed(kind.__mro__) if function.__name__ in vars(base)), kind)
    home = getattr(function, "__module__", None) or defining.__module__
    return home.partition(".")[0] in _ONLY_COMPUTE and function.__name__ not in ("input", "fromfile")


def _is_called_by_the_step(frame: FrameType | None) -> bool:
    """Directly, or through the standard library or NumPy. torch's own imports and timers give the step no value."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in ("torch", "lightning", "triton", "importlib", "logging", "warnings") or _is_ours(module):
            return False
        if package not in _FRAMEWORKS:
            return True
        frame = frame.f_back
    return False


def describe(values: Iterable[Any], names: Set[str], device_type: str) -> list[Any]:
    """A list that changes whenever one of the values does. `names` are the names that the step's code mentions."""
    description: list[Any] = []
    waiting, seen = deque((value, True) for value in values), {}
    while waiting:
        value, is_named = waiting.popleft()
        if type(value) is Seal:  # The step has never read what a closed one holds.
            value = value.content if value.is_open else None
        kind = type(value)
        if kind in SCALARS:
            description.append(value if value == value else "nan")
        elif issubclass(kind, Tensor):
            description.append(_tensor_state(value, device_type))
        elif id(value) not in seen:
            seen[id(value)] = value  # Keeping the value stops its id from being used again.
            own, parts = _taken_apart(value, is_named, names)
            description.append(own)
            waiting.extend(parts)
    return description


def _taken_apart(value: Any, is_named: bool, names: Set[str]) -> tuple[Any, Iterable[tuple[Any, bool]]]:
    """What the value is in itself, and what it holds."""
    if isinstance(value, _OPAQUE):
        return type(value), ()
    if isinstance(value, nn.Module):
        return id(value), ((item, name in names) for name, item in vars(value).items() if name not in _SKIPPED)
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        items = [*value, *value.values()] if isinstance(value, dict) else list(value)
        return (items, ()) if SCALARS.issuperset(map(type, items)) else (len(items), ((i, is_named) for i in items))
    if isinstance(value, np.ndarray | np.generic):
        return (zlib.crc32(value.tobytes()), value.shape), ()
    if isinstance(value, type | ModuleType):
        return id(value), _named_attributes(value, names)
    if is_table(value):
        return (zlib.crc32(pickle.dumps(value.to_numpy())), value.shape) if is_named else id(value), ()
    if _is_ours(type(value).__module__):
        return type(value), ()
    if (inner := _hidden_state(value)) is not None:
        return getattr(value, "__code__", type(value)), ((item, True) for item in inner)
    if is_named and (isinstance(value, Iterator) or _is_compiled_container(value)):
        return object(), ()  # Its state cannot be seen, so it never counts as unchanged.
    slots = (name for name in getattr(value, "__slots__", ()) if hasattr(value, name))
    attributes: Mapping[str, Any] = getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots}
    return getattr(value, "__qualname__", type(value)), ((item, name in names) for name, item in attributes.items())


def _is_compiled_container(value: Any) -> bool:
    """Whether it is a compiled object that can be indexed or read as a number, such as an open database."""
    kind = type(value)
    methods = (getattr(kind, name, None) for name in ("__getitem__", "__float__", "__index__", "__bool__"))
    is_compiled = any(method is not None and type(method) is not FunctionType for method in methods)
    return (
        is_compiled and kind.__module__.partition(".")[0] not in _ONLY_COMPUTE and not isinstance(value, Enum | Number)
    )


def _hidden_state(value: Any) -> Iterable[Any] | None:
    match value:
        case FunctionType():
            cells = []
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    cells.append(cell.cell_contents)
            return (*cells, *fixed_parts(value))
        case MethodType():
            return fixed_parts(value)
        case partial():
            return value.func, value.args, value.keywords
        case torch.optim.Optimizer():
            return [value.param_groups]
        case random.SystemRandom():
            return [iter(())]
        case random.Random():
            return [value.getstate()]
        case np.random.Generator():
            return [value.bit_generator.state]
        case np.random.RandomState():
            return [value.get_state()]
    return None


def _named_attributes(owner: type | ModuleType, names: Set[str]) -> list[tuple[Any, bool]]:
    """Of the user's own modules and classes, which may hold settings."""
    owners = [(c, c.__module__) for c in owner.__mro__] if isinstance(owner, type) else [(owner, owner.__name__)]
    return [(v, True) for one, module in owners if _is_users(module) for k, v in vars(one).items() if k in names]


def _tensor_state(tensor: Tensor, device_type: str) -> Any:
    if is_mapped(tensor):
        return None
    place = (tensor.data_ptr(), tensor.stride()) if tensor.layout is torch.strided else id(tensor)
    # A graph reads its own device's memory afresh, but takes any other tensor's value once.
    return place, tensor.shape, tensor.requires_grad, tensor.device.type == device_type or version(tensor)


def _is_ours(module: str) -> bool:
    return module.startswith("lightning_dp.") and not module.startswith("lightning_dp.recipes")


@cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in _FRAMEWORKS and not _is_ours(module) and not file.startswith(_INSTALLED)
