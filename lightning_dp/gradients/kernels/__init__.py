"""Triton kernels for CUDA. Each has a plain torch twin in the rule or form that calls it.

The modules load on first use, after `can_run` has said yes, since Triton is not shipped for every platform.
"""

import functools
import importlib.util
from types import ModuleType

import torch
from torch import Tensor


def __getattr__(name: str) -> ModuleType:
    if name not in ("normalisation", "outer"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")


def can_run(tensor: Tensor) -> bool:
    return tensor.is_cuda and _has_triton(tensor.device)


def on_tensor_cores(left: Tensor, right: Tensor) -> bool:
    """Products of half-precision numbers are exact in float32, so tensor cores cost these no accuracy."""
    return left.dtype is right.dtype and left.dtype.itemsize == 2 and can_run(left)


@functools.cache
def _has_triton(device: torch.device) -> bool:
    return importlib.util.find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)
