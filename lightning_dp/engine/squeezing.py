"""`output.squeeze()` keeps the batch axis of a real batch, and would remove that of a batch of one."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SQUEEZES = (Tensor.squeeze, Tensor.squeeze_, torch.squeeze)


class KeepFirstAxis(TorchFunctionMode):
    """Only for a step that fails otherwise, since the first axis is not always the batch."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _SQUEEZES and len(args) == 1 and not kwargs and args[0].dim():
            return func(args[0], tuple(range(1, args[0].dim()))) if args[0].dim() > 1 else args[0]
        return func(*args, **kwargs or {})
