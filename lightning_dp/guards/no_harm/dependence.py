"""Tells which of a step's writes depend on its batch, by comparing passes on different made-up inputs."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_dp.engine.trees import leaves_of
from lightning_dp.guards.no_harm.influence import Influence
from lightning_dp.guards.no_harm.made_up import MadeUp, is_part_of_example
from lightning_dp.guards.no_harm.made_up_step import Failed, MadeUpStep
from lightning_dp.guards.no_trace.holders import ABSENT, DictHolder, Write
from lightning_dp.guards.no_trace.reach import is_table
from lightning_dp.guards.no_trace.snapshot import Snapshot
from lightning_dp.guards.no_trace.tensors import TensorCopy


class WriteDependence(NamedTuple):
    """How the batch affects one place that a step writes to."""

    write: Write
    #: For each leaf of the written value, whether it depends on the batch.
    leaves: tuple[bool, ...]
    #: Whether the batch decides if, or under which key, the write is made.
    is_conditional: bool

    @property
    def depends_on_batch(self) -> bool:
        return self.is_conditional or any(self.leaves)


class _Seen(NamedTuple):
    """A write in one pass, the leaves of its value, and whether each was computed from the batch."""

    write: Write
    leaves: list[Any]
    influenced: list[bool]


def writes_by_place(snapshot: Snapshot) -> Iterator[tuple[Hashable, Write]]:
    """What has changed since the snapshot. New whole-number keys, such as a hook's or a step's, go by their order."""
    for holder in snapshot.changed():
        numbered: Counter[int] = Counter()
        for write in holder.writes():
            if isinstance(holder, DictHolder) and write.before is ABSENT and type(write.key) is int:
                numbered[id(write.owner)] += 1
                yield (id(write.owner), ABSENT, numbered[id(write.owner)]), write
            else:
                yield write.place, write


def is_new_in(snapshot: Snapshot) -> Any:
    """Says which objects in a written value to look into: those that the pass has made."""
    return lambda value: is_part_of_example(value) and not snapshot.holds(value) and snapshot.enters(value)


def judge(step: MadeUpStep, snapshot: Snapshot, inputs: list[MadeUp], main: Any) -> dict[Hashable, WriteDependence]:
    """`main` gives the batch of the public pass, and `inputs` are others. Raises `Failed` if `main` does not run."""
    first, again = _observe(step, snapshot, main()), _observe(step, snapshot, main())
    others = []
    for batch, nudges in ((main(), True), *((made_up.batch(), False) for made_up in inputs)):
        with contextlib.suppress(Failed):
            others.append(_observe(step, snapshot, batch, nudges))
    verdicts = {}
    for place in {place: None for outcome in (first, again, *others) for place in outcome}:
        seen = [outcome[place] for outcome in (first, *others) if place in outcome]
        if seen:
            verdicts[place] = _verdict(seen, first.get(place), again.get(place), is_always=len(seen) > len(others))
    return verdicts


def _verdict(seen: list[_Seen], first: _Seen | None, again: _Seen | None, is_always: bool) -> WriteDependence:
    """What differs between two passes on one input, such as a time or a handle's number, does not come from it."""
    own = seen[0]
    write = own.write._replace(after=None)
    if first is None or again is None:
        return WriteDependence(write, (), is_conditional=first is None)
    has_steady_key = first.write.key == again.write.key
    if not is_always or (has_steady_key and any(other.write.key != own.write.key for other in seen)):
        return WriteDependence(write, (), is_conditional=True)
    if any(len(other.leaves) != len(own.leaves) for other in (*seen, again)):
        return WriteDependence(write, (True,) * len(own.leaves), is_conditional=False)
    leaves = tuple(
        own.influenced[index]
        or (are_alike(leaf, again.leaves[index]) and not all(are_alike(leaf, other.leaves[index]) for other in seen))
        for index, leaf in enumerate(own.leaves)
    )
    return WriteDependence(write, leaves, is_conditional=False)


def _observe(step: MadeUpStep, snapshot: Snapshot, batch: Any, nudges: bool = False) -> dict[Hashable, _Seen]:
    outcome = {}
    with step.undone():
        with Influence(leaves_of(batch, is_part_of_example), nudges) as influence:
            step.run(batch)
        for place, write in writes_by_place(snapshot):
            leaves = leaves_of(write.after, is_new_in(snapshot))
            influenced = list(map(influence.reaches, leaves))
            values = [write.holder.read()] if type(write.holder) is TensorCopy else leaves
            outcome[place] = _Seen(write, values, influenced)
    return outcome


def are_alike(first: Any, second: Any) -> bool:
    """Equal up to rounding, as far as can be seen."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        with contextlib.suppress(RuntimeError):  # Some layouts and types cannot be compared.
            return bool(torch.allclose(first.detach(), second.detach(), 1e-5, 0, equal_nan=True))
        return True
    if type(first) is not type(second):
        return False
    if is_table(first):
        return bool(first.equals(second))
    if isinstance(first, np.ndarray | np.generic):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, int | float | complex | str | bytes | set | frozenset | bytearray):
        return bool(first == second or (first != first and second != second))
    return True
