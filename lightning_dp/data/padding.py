"""Pads each example by its own size alone, to one of a few public sizes, so that ragged ones share a few passes.

How far an example is padded never depends on its companions. So its gradient does not, whatever the model does.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dp.engine import Examples
from lightning_dp.engine.engine import Group
from lightning_dp.engine.examples import is_stackable
from lightning_dp.engine.trees import Structure, flatten
from lightning_dp.engine.units import SpreadUnit, Units

# Short examples are cheap beside the cost of a pass, so sizes double up to `_LONG`. From there on, padding costs more.
_SHORTEST, _LONG = 16, 128

#: One size for each kind of length in an example, such as that of a source text and that of its translation.
Sizes = tuple[int, ...]


def padded_size(size: int) -> int:
    """16, 32, 64, 128, 192, 256, 384, 512 and so on."""
    power = max(_SHORTEST, 1 << (size - 1).bit_length())
    return power * 3 // 4 if power > _LONG and size <= power * 3 // 4 else power


class RaggedAxis(NamedTuple):
    """An axis of one leaf whose length differs between examples."""

    leaf: int
    axis: int
    #: Which of the example's `Sizes` it follows, and by how much it is shorter, as shifted labels are.
    kind: int
    shortfall: int


class Filler(NamedTuple):
    """What the collate function pads a leaf with, and where."""

    value: Any
    is_on_left: bool


@dataclass(frozen=True)
class Padding:
    """The collate function's way of padding. It is a guess, which `guards.startup.padding_check` puts to the test."""

    structure: Structure
    axes: tuple[RaggedAxis, ...]
    fillers: dict[int, Filler]
    #: The leaves that hold a length, with which of the `Sizes` that is.
    lengths: dict[int, int]
    #: The range of each kind of length in the items that it was learnt from. It serves for speed only.
    spans: list[range]

    @classmethod
    def learn(cls, items: Sequence[Any], collate: Callable[[Any], Any]) -> "Padding | None":
        """From a few items, each collated alone and then in pairs. None if they are alike, or are not padded."""

        def collated(*chosen: Any) -> tuple[Structure, list[Any]]:
            leaves: list[Any] = []
            return flatten(collate(copy.deepcopy(list(chosen))), leaves), leaves

        structures, rows = zip(*map(collated, items), strict=True)
        if any(structure != structures[0] for structure in structures):
            return None
        columns = list(zip(*rows, strict=True))
        axes, kinds = _ragged_axes(columns)
        fillers = {}
        for leaf in {axis.leaf for axis in axes}:
            by_size = sorted(range(len(items)), key=lambda row: columns[leaf][row].numel())
            short, long = by_size[0], by_size[-1]
            # Lists in a batch grow with it, so a leaf is known in a pair by its place among the tensors.
            place = sum(map(is_stackable, rows[0][:leaf]))
            pair = list(filter(is_stackable, collated(items[short], items[long])[1]))[place]
            if (filler := _filler(columns[leaf][short], pair)) is None:
                return None
            fillers[leaf] = filler
        numbers = {leaf: [_as_number(value) for value in column] for leaf, column in enumerate(columns)}
        lengths = {leaf: kinds.index(own) for leaf, own in numbers.items() if own in kinds}
        spans = [range(min(sizes), max(sizes) + 1) for sizes in kinds]
        return cls(structures[0], tuple(axes), fillers, lengths, spans) if axes else None

    def sizes_for(self, parts: Sequence[Examples]) -> Sizes | None:
        """What these rows of one unit are padded to, going by the longest. None if they are of another make."""
        if not all(map(self._fits, parts)):
            return None
        longest = map(max, zip(*map(self.own_sizes, parts), strict=True))
        return tuple(map(padded_size, longest))

    def padded(self, examples: Examples, sizes: Sizes) -> Examples:
        columns: list[Any] = list(examples.columns)
        missing = [size - own for size, own in zip(sizes, self.own_sizes(examples), strict=True)]
        for leaf, axis, kind, _ in self.axes:
            value, is_on_left = self.fillers[leaf]
            margins = (missing[kind], 0) if is_on_left else (0, missing[kind])
            columns[leaf] = F.pad(columns[leaf], (0, 0) * (columns[leaf].dim() - axis - 2) + margins, value=value)
        return Examples(examples.structure, tuple(columns), examples.size, is_padded=True)

    def regroup(
        self, groups: Sequence[Group], allows: Callable[[Examples, Sizes], bool], most_rows: int | None
    ) -> list[Group]:
        """The same examples, padded to the sizes that `allows` accepts, and joined where they are then alike."""
        alike: dict[tuple[bool, Hashable], list[list[Examples]]] = defaultdict(list)
        apart: list[Group] = []
        for group in (unit for one in groups for unit in (one.one_by_one() if isinstance(one, Units) else [one])):
            parts = group.parts if isinstance(group, SpreadUnit) else [group]
            if (sizes := self.sizes_for(parts)) and all(allows(part, sizes) for part in parts):
                parts = [self.padded(part, sizes) for part in parts]
            outlines, rows = {part.outline for part in parts}, sum(part.size for part in parts)
            if isinstance(group, SpreadUnit) and (len(outlines) > 1 or rows > (most_rows or rows)):
                apart.append(SpreadUnit(parts))
            else:
                alike[isinstance(group, SpreadUnit), outlines.pop()].append(parts)
        for (are_units, _), members in alike.items():
            joined = Examples.join([part for parts in members for part in parts])
            counts = np.array([sum(part.size for part in parts) for parts in members])
            apart.append(Units(joined, counts) if are_units else joined)
        return apart

    def _fits(self, examples: Examples) -> bool:
        columns = examples.columns
        return examples.structure == self.structure and all(
            isinstance(column := columns[leaf], Tensor) and column.dim() > axis + 1 for leaf, axis, *_ in self.axes
        )

    def own_sizes(self, examples: Examples) -> list[int]:
        columns: Sequence[Any] = examples.columns
        sizes = {kind: columns[leaf].shape[axis + 1] + shortfall for leaf, axis, kind, shortfall in self.axes}
        return [sizes[kind] for kind in range(len(sizes))]


def _ragged_axes(columns: list[tuple[Any, ...]]) -> tuple[list[RaggedAxis], list[list[int]]]:
    """Axes that grow and shrink together are of one kind. With them come each kind's sizes in the rows."""
    together: dict[tuple[int, ...], list[tuple[int, int, int]]] = defaultdict(list)
    for leaf, column in enumerate(columns):
        if all(is_stackable(value) and value.dim() == column[0].dim() for value in column):
            for axis, sizes in enumerate(zip(*(value.shape for value in column), strict=True)):
                if len(set(sizes)) > 1:
                    together[tuple(size - sizes[0] for size in sizes)].append((leaf, axis, sizes[0]))
    axes, kinds = [], []
    for kind, (changes, members) in enumerate(together.items()):
        longest = max(size for *_, size in members)
        axes += [RaggedAxis(leaf, axis, kind, longest - size) for leaf, axis, size in members]
        kinds.append([longest + change for change in changes])
    return axes, kinds


def _filler(alone: Tensor, pair: Tensor) -> Filler | None:
    """Finds the example in a corner of the pair. The opposite corner of its row is then padding."""
    sizes = list(zip(alone.shape, pair.shape, strict=False))
    if alone.dim() != pair.dim() or (1, 2) not in sizes or not alone.numel():
        return None
    rows = pair.split(1, sizes.index((1, 2)))
    for row in rows:  # Some collate functions sort by length.
        for is_on_left in (False, True):
            corner = row[tuple(slice(-size, None) if is_on_left else slice(size) for size in alone.shape)]
            if torch.equal(corner, alone):
                return Filler(row.flatten()[0 if is_on_left else -1].item(), is_on_left)
    return Filler(rows[0].flatten()[-1].item(), False)  # Others draw at random, as for masked words.


def _as_number(value: Any) -> Any:
    if is_stackable(value) and value.numel() == 1 and not value.is_floating_point():
        return value.item()
    return value if type(value) is int else None
