"""Records the kernels that a function runs on the CPU, to run them again with none of the Python around them.

As in a CUDA graph, a tensor is known by its memory. Views are therefore not operations, and memory that the function
did not allocate, such as a weight, is read afresh at each replay.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx

from lightning_dp._compat.torch_internals import (
    TorchDispatchMode,
    memory_of,
    noticing_exports,
    without_autograd,
    written_by,
)
from lightning_dp.engine.trees import flatten, map_leaves, rebuild

_READS_VALUES = "the step reads a tensor's values into Python, or has a shape that depends on them"


class Unrecordable(BaseException):
    """A replay could differ from the function. Not an `Exception`, so that user code cannot swallow it."""


class Recording:
    """`function(inputs)`, for any inputs that are laid out like these. It may return tensors in any containers."""

    def __init__(self, function: Callable[[], Any], inputs: list[Tensor]) -> None:
        recorder = _KernelRecorder(inputs)
        with noticing_exports() as exports, recorder:
            output = function()
        if exports:
            raise Unrecordable(_READS_VALUES)
        leaves: list[Any] = []
        self._structure = flatten(output, leaves)
        recorder.graph.output([recorder.argument(leaf) for leaf in leaves])
        self._run = fx.GraphModule({}, recorder.graph).forward
        self._outside = recorder.outside
        self.kernels, self.bytes = recorder.kernels, recorder.bytes

    def __call__(self, inputs: list[Tensor]) -> Any:
        with without_autograd():
            return rebuild(self._structure, iter(self._run(inputs, self._outside)))


class _KernelRecorder(TorchDispatchMode):
    """Sees operations after vmap, autograd and autocast have done their work."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.kernels = self.bytes = 0
        #: Views of the memory that was there before.
        self.outside: list[Tensor] = []
        given, self._outside = self.graph.placeholder("inputs"), self.graph.placeholder("outside")
        self._owners: dict[Hashable, fx.Node] = {}
        self._views: dict[Hashable, fx.Node] = {}
        for index, tensor in enumerate(inputs):
            self._own(tensor, self._item(given, index))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_values(func, args):
            raise Unrecordable(_READS_VALUES)
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = written_by(func, args, kwargs)
        if any(_kind(tensor) not in self._owners for tensor in written):
            raise Unrecordable("the step writes to a tensor that outlives it")
        output = func(*args, **kwargs)
        results = output if isinstance(output, list | tuple) else [output]
        if results and not written and _are_views(results, args):
            return output
        node = self.graph.call_function(func, *map_leaves(self.argument, (args, kwargs)))
        self.kernels += 1
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and _kind(result) not in self._owners:
                self._own(result, node if result is output else self._item(node, index))
        return output

    def argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        kind, layout = _kind(value), _layout(value)
        if (kind, layout) not in self._views:
            if kind in self._owners:
                self._views[kind, layout] = self.graph.call_method("as_strided", (self._owners[kind], *layout))
            else:
                self._views[kind, layout] = self._item(self._outside, len(self.outside))
                self.outside.append(value.detach())
        return self._views[kind, layout]

    def _own(self, tensor: Tensor, node: fx.Node) -> None:
        kind = _kind(tensor)
        self._owners[kind] = self._views[kind, _layout(tensor)] = node
        self.bytes += tensor.nbytes

    def _item(self, sequence: fx.Node, index: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (sequence, index))


def _kind(tensor: Tensor) -> Hashable:
    """Tensors of one kind are strided views of each other."""
    return memory_of(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _are_views(results: Any, args: tuple) -> bool:
    source = _kind(args[0]) if args and isinstance(args[0], Tensor) else None
    return all(isinstance(result, Tensor) and _kind(result) == source for result in results)


def _depends_on_values(func: Any, args: tuple) -> bool:
    if func is torch.ops.aten.index.Tensor:  # Among indices, only a mask gives a shape that varies.
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
