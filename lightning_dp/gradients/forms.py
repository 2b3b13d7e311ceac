"""Forms that hold one parameter's gradient for every example of a batch, mostly without writing it out.

A form answers two questions: how long is each example's gradient, and what is their weighted sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dp.gradients import kernels
from lightning_dp.gradients.arithmetic import add_product, batched_product, precise, squared_norms

# In one factor of one example.
_MOST_NUMBERS = 2**34


class Norms(NamedTuple):
    squared: Tensor
    #: The size of the terms that were added up to get `squared`, if they can cancel. Rounding error scales with it.
    terms: Tensor | None = None

    def select(self, rows: slice) -> "Norms":
        return Norms(self.squared[rows], None if self.terms is None else self.terms[rows])

    @classmethod
    def joined(cls, parts: "list[Norms]") -> "Norms":
        """The examples of each part in turn."""
        terms = [torch.zeros_like(part.squared) if part.terms is None else part.terms for part in parts]
        return cls(torch.cat([part.squared for part in parts]), torch.cat(terms))

    @classmethod
    def of_gram_products(cls, total: Tensor, absolute: Tensor, lengths: Tensor, squares: Tensor) -> "Norms":
        """`lengths` is Σₜ‖leftₜ‖‖rightₜ‖. Its square counts for less: it needs every pair to round the same way."""
        return cls(total, _underflow(squares).add_(absolute).addcmul_(lengths, lengths, value=1 / 32))


def _underflow(squares: Tensor) -> Tensor:
    """As `terms`, from both factors' squares: what is missed if one's round to zero while the other's are huge."""
    limits = torch.finfo(squares.dtype)
    return squares * (_MOST_NUMBERS * limits.tiny / limits.eps)


class Factors(NamedTuple):
    """What each example is multiplied by. A factor of zero erases the example, even a non-finite one."""

    values: Tensor
    all_finite: bool

    def erase(self, tensor: Tensor) -> Tensor:
        return tensor if self.all_finite else tensor.nan_to_num(0, 0, 0)

    def scale(self, tensor: Tensor) -> Tensor:
        return self.erase(tensor) * self.values.view(-1, *[1] * (tensor.dim() - 1))


class Members(NamedTuple):
    """Which examples make up each unit, [unit, slot], and which slots are not padding, if any is."""

    rows: Tensor
    real: Tensor | None

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def gather_real(self, tensor: Tensor) -> Tensor:
        taken = self.gather(tensor)
        return taken if self.real is None else taken.mul_(self.real.view(*self.real.shape, *[1] * (tensor.dim() - 1)))


class Form(ABC):
    @abstractmethod
    def norms(self) -> Norms: ...

    @abstractmethod
    def add_to(self, total: Tensor, factors: Factors) -> None:
        """Add the weighted sum over examples to `total`, in `total`'s precision."""

    @abstractmethod
    def select(self, rows: Tensor | slice) -> "Form": ...

    @abstractmethod
    def written_out(self) -> Tensor:
        """[example, *parameter shape]."""

    def cheapest(self) -> "Form":
        """This form, or `Dense` where that takes less work and memory."""
        return self

    def pooled(self, members: Members) -> "Form":
        """The sum over each unit's examples."""
        return Dense(members.gather_real(precise(self.written_out())).sum(1))

    def dot(self, direction: Tensor) -> Tensor:
        """Each example's inner product with one tensor of the parameter's shape."""
        return self.written_out().flatten(1).to(direction.dtype) @ direction.flatten()


@dataclass
class Dense(Form):
    """Written out. The norm is taken from the very numbers that are summed, so nothing can cancel."""

    values: Tensor

    def _in_memory_order(self) -> tuple[Tensor, list[int]]:
        values = self.values
        if values.dim() == 2:
            return values, [0]
        order = sorted(range(values.dim() - 1), key=lambda axis: -values.stride(axis + 1))
        return values.permute(0, *[axis + 1 for axis in order]).reshape(len(values), -1), order

    def norms(self) -> Norms:
        return Norms(squared_norms(self._in_memory_order()[0]))

    def add_to(self, total: Tensor, factors: Factors) -> None:
        rows, order = self._in_memory_order()
        target = total.permute(order)
        target += (factors.values @ factors.erase(rows).to(total.dtype)).view(target.shape)

    def select(self, rows: Tensor | slice) -> Form:
        return Dense(self.values[rows])

    def written_out(self) -> Tensor:
        return self.values


@dataclass
class Outer(Form):
    """Σₜ leftₜ rightₜᵀ, both [example, position, feature]: a linear layer's output gradient and input."""

    left: Tensor
    right: Tensor

    @staticmethod
    def pays(positions: int, rows: int, columns: int) -> bool:
        """Whether the factors are smaller than their product. Gram matrices are then the cheaper norm, too."""
        return positions == 1 or positions * (rows + columns) <= rows * columns

    def cheapest(self) -> Form:
        return (
            self
            if self.pays(self.left.shape[1], self.left.shape[2], self.right.shape[2])
            else Dense(self.written_out())
        )

    def norms(self) -> Norms:
        if self.left.shape[1] == 1:
            of_left, of_right = squared_norms(self.left[:, 0]), squared_norms(self.right[:, 0])
            return Norms(of_left * of_right, _underflow(of_left + of_right))
        if self._suits_kernels():
            return Norms.of_gram_products(*kernels.outer.norms(self.left, self.right))
        left, right = precise(self.left), precise(self.right)
        of_left, of_right = batched_product(left, left.mT), batched_product(right, right.mT)
        squares = (of_left.diagonal(dim1=1, dim2=2) + of_right.diagonal(dim1=1, dim2=2)).sum(1)
        pairs = of_left.mul_(of_right)
        lengths = pairs.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return Norms.of_gram_products(pairs.sum((1, 2)), pairs.abs_().sum((1, 2)), lengths, squares)

    def _suits_kernels(self) -> bool:
        return kernels.on_tensor_cores(self.left, self.right) and self.left.shape[1] >= 8

    def add_to(self, total: Tensor, factors: Factors) -> None:
        if self._suits_kernels() and total.dtype is torch.float32 and total.is_contiguous():
            kernels.outer.add_weighted(total, factors.values, self.left, self.right)
            return
        left, right = self.left.to(total.dtype), self.right.to(total.dtype)
        if left.shape[2] <= right.shape[2]:
            left, right = factors.scale(left), factors.erase(right)
        else:
            left, right = factors.erase(left), factors.scale(right)
        add_product(total, left.flatten(0, 1), right.flatten(0, 1))

    def select(self, rows: Tensor | slice) -> Form:
        return Outer(self.left[rows], self.right[rows])

    def pooled(self, members: Members) -> Form:
        return Outer(members.gather_real(self.left).flatten(1, 2), members.gather(self.right).flatten(1, 2))

    def written_out(self) -> Tensor:
        return batched_product(self.left.mT, self.right)

    def dot(self, direction: Tensor) -> Tensor:
        return (self.right.to(direction.dtype) @ direction.T).mul_(self.left).sum((1, 2))


@dataclass
class Rows(Form):
    """`values` [example, position, feature] added to the rows `ids` [example, position] of a table."""

    ids: Tensor
    values: Tensor
    shape: tuple[int, ...]

    def cheapest(self) -> Form:
        """Add up repeated ids within each example. What is left is the gradient itself, so nothing can cancel."""
        _, positions, width = self.values.shape
        if positions == 1:
            return self
        if positions >= self.shape[0]:
            return Dense(self.written_out())
        ordered, order = self.ids.sort(dim=1)
        ranks = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
        slots = Rows(torch.empty_like(ranks).scatter_(1, order, ranks), self.values, (positions, width))
        ids = torch.zeros_like(ordered).scatter_(1, ranks, ordered)
        return Rows(ids, slots.written_out(), self.shape)

    def norms(self) -> Norms:
        return Norms(squared_norms(self.values.flatten(1)))

    def add_to(self, total: Tensor, factors: Factors) -> None:
        total.index_add_(0, self.ids.flatten(), factors.scale(self.values).reshape(-1, *self.shape[1:]))

    def select(self, rows: Tensor | slice) -> Form:
        return Rows(self.ids[rows], self.values[rows], self.shape)

    def pooled(self, members: Members) -> Form:
        return Rows(members.gather(self.ids).flatten(1), members.gather_real(self.values).flatten(1, 2), self.shape)

    def written_out(self) -> Tensor:
        values = precise(self.values)
        size, _, width = values.shape
        starts = torch.arange(size, device=values.device)[:, None] * self.shape[0]
        tables = values.new_zeros(size * self.shape[0], width)
        return tables.index_add_(0, (self.ids + starts).flatten(), values.flatten(0, 1)).view(size, *self.shape)

    def dot(self, direction: Tensor) -> Tensor:
        return (direction[self.ids].reshape(self.values.shape) * self.values).sum((1, 2))


@dataclass
class Scaled(Form):
    """A multiple of one direction that all examples share, such as the gradient of an L2 term."""

    multiples: Tensor
    direction: Tensor

    def norms(self) -> Norms:
        return Norms(precise(self.multiples).square() * squared_norms(self.direction.reshape(1, -1)))

    def add_to(self, total: Tensor, factors: Factors) -> None:
        total.addcmul_(self.direction.nan_to_num(0, 0, 0), factors.scale(self.multiples).sum())

    def select(self, rows: Tensor | slice) -> Form:
        return Scaled(self.multiples[rows], self.direction)

    def pooled(self, members: Members) -> Form:
        return Scaled(members.gather_real(self.multiples).sum(1), self.direction)

    def written_out(self) -> Tensor:
        return self.multiples.view(-1, *[1] * self.direction.dim()) * self.direction

    def dot(self, direction: Tensor) -> Tensor:
        return self.multiples * (self.direction * direction).sum()


@dataclass
class Sum(Form):
    """Uses of one parameter that have different forms, such as an embedding tied to an output layer."""

    parts: Sequence[Form]

    def norms(self) -> Norms:
        each = [part.norms() for part in self.parts]
        squared = sum(n.squared for n in each) + 2 * sum(_inner(*pair) for pair in combinations(self.parts, 2))
        lengths = torch.stack([n.squared for n in each]).abs().sqrt().sum(0)
        return Norms(squared, lengths.square() + sum(n.terms for n in each if n.terms is not None))  # type: ignore[arg-type]

    def add_to(self, total: Tensor, factors: Factors) -> None:
        for part in self.parts:
            part.add_to(total, factors)

    def select(self, rows: Tensor | slice) -> Form:
        return Sum([part.select(rows) for part in self.parts])

    def written_out(self) -> Tensor:
        first, *rest = (precise(part.written_out()) for part in self.parts)
        return sum(rest, first)


def _inner(first: Form, second: Form) -> Tensor:
    """`combine` orders the parts as Outer, Rows, Scaled."""
    if isinstance(second, Scaled):
        return first.dot(precise(second.direction)) * second.multiples
    assert isinstance(first, Outer)
    assert isinstance(second, Rows)
    touched = first.left.gather(2, second.ids[:, None].expand(-1, first.left.shape[1], -1))
    return (precise(first.right) @ precise(second.values).mT).mul_(touched).sum((1, 2))


def combine(uses: Sequence[Form]) -> Form:
    """One form for the sum of all uses of a parameter, so that its norm has the cross terms."""
    if len(uses) == 1:
        return uses[0].cheapest()
    parts: list[Form] = []
    if outers := [use for use in uses if isinstance(use, Outer)]:
        parts.append(Outer(_join([o.left for o in outers]), _join([o.right for o in outers])).cheapest())
    if rows := [use for use in uses if isinstance(use, Rows)]:
        parts.append(Rows(_join([r.ids for r in rows]), _join([r.values for r in rows]), rows[0].shape).cheapest())
    parts += [use for use in uses if not isinstance(use, Outer | Rows)]
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Outer | Rows | Scaled) for part in parts):
        return Sum(parts)
    return Dense(Sum(parts).written_out())


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)
