"""What the core needs of the processes that train together."""

from typing import Protocol, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


class Processes(Protocol):
    """A private strategy is one of these."""

    @property
    def world_size(self) -> int: ...

    @property
    def global_rank(self) -> int: ...

    @property
    def root_device(self) -> torch.device: ...

    def add_up(self, values: Tensor) -> None:
        """Replace each process's values by their sum over all processes."""

    def broadcast(self, value: Value, /) -> Value:
        """The first process's value."""


class OneProcess:
    """The `Processes` of a run that has no others."""

    world_size, global_rank = 1, 0

    def __init__(self, root_device: torch.device) -> None:
        self.root_device = root_device

    def add_up(self, values: Tensor) -> None:
        pass

    def broadcast(self, value: Value, /) -> Value:
        return value
