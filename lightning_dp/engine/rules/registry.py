"""Which operations have a fast rule.

A *rule* takes the tape and the operation's arguments. It runs outside the mapping, on whole batches, and must treat
each example separately. It may return `NotImplemented`, and the exact fallback takes over.
A *decomposition* rewrites an operation as simpler ones, inside the mapping.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_dp._compat.torch_internals import is_mapped

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _registrar(table: dict[Any, Callable[..., Any]]) -> Callable[..., Callable[[Function], Function]]:
    def for_operations(*operations: Any) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            table.update(dict.fromkeys(operations, function))
            return function

        return register

    return for_operations


rule = _registrar(RULES)
decomposition = _registrar(DECOMPOSITIONS)


def all_shared(*weights: Tensor | None) -> bool:
    return not any(weight is not None and is_mapped(weight) for weight in weights)


def real_and_shared(*weights: Tensor | None) -> bool:
    """Forms hold real numbers. A complex weight's gradient needs conjugates, so autograd has to work it out."""
    return all_shared(*weights) and not any(weight is not None and weight.is_complex() for weight in weights)


def detached(weight: Any) -> Any:
    return None if weight is None else weight.detach()


def autocast(tensor: Tensor) -> Tensor:
    """Cast as autocast would for a matrix product, so that the copy on the tape is the one that the kernel uses."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype is not torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
