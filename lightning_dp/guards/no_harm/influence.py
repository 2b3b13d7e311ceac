"""Watches the operations of a pass on made-up input."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lightning_dp._compat.torch_internals import (
    TorchDispatchMode,
    memory_of,
    reads_a_number,
    tree_leaves,
    tree_map_only,
    written_by,
)


class Influence(TorchDispatchMode):
    """Follows which tensors are computed from the values of `batch`.

    With `nudges`, each number that Python takes from such a tensor is raised by one. A count of right answers then
    differs from another pass's, even if it happens to be zero for every made-up input.
    """

    def __init__(self, batch: list[Any], nudges: bool = False) -> None:
        super().__init__()
        self._nudges = nudges
        self._influenced = {_memory(tensor) for tensor in batch if isinstance(tensor, Tensor)}

    def reaches(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and _memory(value) in self._influenced

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        takes_shape_only = name.startswith("new_") or name.endswith("_like")
        if takes_shape_only or not any(map(self.reaches, tree_leaves((args, kwargs)))):
            return output
        if self._nudges and reads_a_number(func) and not isinstance(output, bool):
            return output + 1
        results = (*tree_leaves(output), *written_by(func, args, kwargs))
        self._influenced.update(_memory(result) for result in results if isinstance(result, Tensor))
        return output


def _memory(tensor: Tensor) -> Hashable:
    return memory_of(tensor) if tensor.layout is torch.strided else id(tensor)


class CheckedOnTheCpu(TorchDispatchMode):
    """Made-up input can be out of range. On the CPU that is an error; on a GPU it would end the process.

    So each operation that checks its arguments' values is first run on copies on the CPU.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
        checks_floats = any(word in func.__name__ for word in ("assert", "binary_cross_entropy", "multinomial"))
        if (has_indices or checks_floats) and "device" not in kwargs:
            cpu_args, cpu_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), (args, kwargs))
            with contextlib.suppress(NotImplementedError):
                func(*cpu_args, **cpu_kwargs)
        return func(*args, **kwargs)
