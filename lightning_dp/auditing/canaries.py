"""Gradient canaries: made-up units, each of whose gradient is huge on weights that nothing else uses."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: Far above any clip norm, and its square still fits a float32.
LENGTH = 1e9


class CanaryRow(NamedTuple):
    """A canary that is left out becomes a blank, with no gradient. So N does not tell how many are in."""

    number: Tensor
    is_included: Tensor


class CanaryLayer(nn.Module):
    """Two weights for each canary. Even ones use that of a linear layer, and odd ones that of an embedding.

    The weight that a canary does not use gets only noise, which tells the attacker how much there is.
    """

    def __init__(self, canaries: int) -> None:
        super().__init__()
        self.canaries, self.side = canaries, math.isqrt(canaries - 1) + 1
        self.linear = nn.Parameter(torch.zeros(self.side, self.side))
        self.embedding = nn.Parameter(torch.zeros(canaries, 1))

    def forward(self, numbers: Tensor) -> Tensor:
        places = torch.arange(self.side, device=numbers.device)
        column = (numbers[:, None] % self.side == places).to(self.linear.dtype)
        by_linear = (F.linear(column, self.linear) * (numbers[:, None] // self.side == places)).sum(1)
        return torch.where(numbers % 2 == 0, by_linear, F.embedding(numbers, self.embedding)[:, 0])

    def take_gradients(self) -> Tensor:
        """The noised gradients, [used or unused weight, canary]. Neither the optimizer nor its clipping sees them."""
        assert self.linear.grad is not None
        assert self.embedding.grad is not None
        both = torch.stack([self.linear.grad.flatten()[: self.canaries], self.embedding.grad[:, 0]]).cpu().double()
        self.zero_grad()
        both[:, 1::2] = both[:, 1::2].flip(0)
        return both


class CanaryLayers(nn.ModuleList):
    """Spreads each canary's gradient over several layers, so that the audit would expose per-layer clipping."""

    def forward(self, row: CanaryRow) -> Tensor:
        numbers, is_included = (values.to(next(self.parameters()).device) for values in row)
        return LENGTH * (sum(layer(numbers) for layer in self) * is_included).sum()

    def take_gradients(self) -> Tensor:
        return torch.stack([layer.take_gradients() for layer in self if isinstance(layer, CanaryLayer)])
