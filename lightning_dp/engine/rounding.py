"""Worst-case bounds on what rounding does to the norm of a gradient that is not written out.

They rest on one fact. With ε the machine epsilon, each operation is off by at most ε of its operands' size, even on
tensor cores, which truncate. A sum whose terms each pass through at most k operations, in any order, is therefore off
by at most kε times the sum of its terms' magnitudes. For an inner product ⟨x, y⟩, that sum is at most ‖x‖‖y‖.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# In one factor of one example.
_MOST_NUMBERS = 2**34
# The bounds are of first order in kε, and are themselves rounded. This margin covers the rest.
_MARGIN = 1.01


class Norms(NamedTuple):
    """For each example, its gradient's computed squared norm and how far that can be trusted."""

    squared: Tensor
    #: The most by which the true squared norm can differ, if its terms can cancel.
    error: Tensor | None = None
    #: Adding the gradient to a sum rounds as well, by at most ε·√drift in norm, with the ε of that sum.
    drift: Tensor | None = None
    #: About what the squared norm would be if its terms did not cancel. No bound rests on it.
    uncancelled: Tensor | None = None

    def select(self, rows: slice) -> "Norms":
        return Norms(self.squared[rows], *(None if field is None else field[rows] for field in self[1:]))

    def filled(self) -> tuple[Tensor, ...]:
        """With zeros for the fields that it lacks."""
        return tuple(torch.zeros_like(self.squared) if field is None else field for field in self)

    @classmethod
    def joined(cls, parts: Sequence["Norms"]) -> "Norms":
        """The examples of each part in turn."""
        if len(parts) == 1:
            return parts[0]
        return cls(*map(torch.cat, zip(*(part.filled() for part in parts), strict=True)))


class GramSums(NamedTuple):
    """For Σₜ lₜrₜᵀ, sums over pairs of positions of the computed Lₛₜ = ⟨lₛ, lₜ⟩ and Rₛₜ = ⟨rₛ, rₜ⟩."""

    #: Σ LₛₜRₛₜ, which is the squared norm.
    total: Tensor
    #: Σ ‖lₛ‖‖lₜ‖|Rₛₜ|, by which errors in L are multiplied.
    left_weight: Tensor
    #: Σ ‖rₛ‖‖rₜ‖|Lₛₜ|, by which errors in R are multiplied.
    right_weight: Tensor
    #: Σ ‖lₜ‖‖rₜ‖.
    lengths: Tensor
    #: Σ ‖lₜ‖² + ‖rₜ‖².
    squares: Tensor

    def norms(self, positions: int, depths: Sequence[int]) -> Norms:
        """`depths` are the most operations that a term passed through, in an entry of L and in one of R.

        Lₛₜ is off by at most α‖lₛ‖‖lₜ‖ and Rₛₜ by β‖rₛ‖‖rₜ‖, where α and β grow with the length of the inner sum.
        Their product is thus off by α‖lₛ‖‖lₜ‖|Rₛₜ| + β‖rₛ‖‖rₜ‖|Lₛₜ| + αβ‖lₛ‖‖lₜ‖‖rₛ‖‖rₜ‖. Adding up the T² products
        by rows, in tiles or not, takes each through at most 2T + 4 operations.

        The weighted sum adds the T terms lₜrₜᵀ in some order. Each partial sum has a squared norm of at most
        A = Σ|LₛₜRₛₜ|, so the additions are off by Tε√A in all. Casting, scaling and multiplying the factors is off by
        2εΣ‖lₜ‖‖rₜ‖, which is at most 2ε√(TA).
        """
        dtype = self.total.dtype
        alpha, beta = (relative_error(depth, dtype) for depth in depths)
        absolute = torch.minimum(self.left_weight, self.right_weight)  # Each of the two is at least A.
        error = underflow(self.squares).add_(self.left_weight, alpha=alpha).add_(self.right_weight, alpha=beta)
        error.addcmul_(self.lengths, self.lengths, value=alpha * beta)
        error.add_(absolute, alpha=relative_error(2 * positions + 4, dtype))
        drift = absolute.add_(error).mul_(_MARGIN * (positions + 2 * math.sqrt(positions)) ** 2)
        return Norms(self.total, error, drift, self.lengths.square().div_(positions))


def relative_error(operations: int, dtype: torch.dtype) -> float:
    """Of a sum, as a share of its terms' magnitudes, if each term passes through this many operations."""
    return operations * torch.finfo(dtype).eps * _MARGIN


def underflow(squares: Tensor) -> Tensor:
    """From both factors' squares: what a squared norm misses if one's round to zero while the other's are huge."""
    return squares * (8 * _MOST_NUMBERS * torch.finfo(squares.dtype).tiny)
