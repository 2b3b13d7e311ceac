"""Everything that can be reached from some objects, at any size or depth, with a way to put it all back.

Sizes below decide only how quickly a change is found, never whether it is.
"""

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn

from lightning_dp._compat.torch_internals import without_torch_functions
from lightning_dp.guards.no_trace import reach
from lightning_dp.guards.no_trace.holders import DictHolder, Holder, Pickled, Property, are_identical
from lightning_dp.guards.no_trace.reach import ATOMS, Reach
from lightning_dp.guards.no_trace.seals import Seal, can_seal
from lightning_dp.guards.no_trace.tensors import WatchedTensors

# An attribute that holds more than `_LARGE` objects is sealed. Every 256 bytes of an array count as one object.
_LARGE, _BYTES_AN_OBJECT = 1024, 256
# Objects that changed once go back to the first region when this many have been quiet for this long.
_MOST_QUIET, _QUIET_USES = 2, 2
# torch reads these straight from a module's `__dict__`.
_REGISTRIES = frozenset(vars(nn.Module()))


class _Region:
    """Objects that were found together, and are checked together."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.holders: list[Holder] = []
        self.instances: list[Any] = []
        self.tensors: dict[Tensor, str] = {}

    def close(self) -> None:
        """Call it once all objects are in."""
        leaves = [tensor for tensor in self.tensors if tensor.is_leaf]
        self._properties = [Property(self.instances, "__class__"), Property(self.instances, "__dict__")]
        self._properties += [Property(leaves, "requires_grad"), Property(leaves, "grad")]
        self.singles = [holder for holder in self.holders if not holder.views]
        # Each module has a dozen empty dicts of hooks, whose truth is much quicker to ask than a view's length.
        plain = [holder for holder in self.holders if type(holder.target) in (dict, OrderedDict, list, set)]
        self._empty = [holder.target for holder in plain if not holder.target]
        empty = set(map(id, self._empty))
        self._sized = [holder.views[0] for holder in self.holders if holder.views and id(holder.target) not in empty]
        self._lengths = list(map(len, self._sized))
        self._filled = [view for holder in self.holders for view in holder.views if len(view)]
        self._items = list(chain.from_iterable(self._filled))

    def changed(self) -> list[Holder]:
        """Nearly all objects are small dicts, so one pass in C over all their items settles the usual case."""
        is_same = (
            not any(self._empty)
            and list(map(len, self._sized)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._filled), self._items))
        )
        suspects = self.singles if is_same else self.holders
        with without_torch_functions():
            return [holder for holder in chain(suspects, self._properties) if holder.has_changed()]


class Snapshot:
    """The saved state of many objects, valid inside `taken`. Between uses, only what has changed is saved again."""

    def __init__(self) -> None:
        self._reach = Reach()
        self._roots: list[Any] = []
        self._regions: list[_Region] = []
        #: By id, the use at which an object last changed. Those that change are kept out of the first, large region.
        self._changed_at: dict[int, int] = {}
        self._uses = 0
        self._changing_holders: list[Holder] = []
        self._is_stale = self.may_seal = True
        self._seals: dict[tuple[int, str], Seal] = {}
        self.tensors = WatchedTensors()

    @contextlib.contextmanager
    def taken(self, roots: list[Any], shallow: Iterable[Any] = (), outside: Iterable[Any] = ()) -> Iterator[None]:
        """Watch all that `roots` lead to, and the attributes themselves of the objects in `shallow`."""
        self._reach.outside = {id(value): value for value in outside}
        try:
            for seal in self._seals.values():
                if not seal.is_open:
                    seal.apply()
            self._refresh(roots, shallow)
            yield
        finally:
            for seal in self._seals.values():
                seal.remove()
            self._seals = {key: seal for key, seal in self._seals.items() if self.holds(seal.owner)}
            self.tensors.watch({})

    def changed(self) -> list[Holder]:
        first, *others = self._regions
        changed, recent = first.changed(), [holder for region in others for holder in region.changed()]
        self._note_changing(changed)
        self._changed_at |= {id(h.target): self._uses for h in recent if id(h.target) in self._changed_at}
        return [*changed, *recent, *self.tensors.changed()]

    def restore(self) -> list[Holder]:
        """Put everything back. Returns what had changed."""
        changed = self.changed()
        with contextlib.ExitStack() as stack:  # If one cannot be put back, the others still are.
            for holder in changed:
                stack.callback(holder.restore)
        return changed

    def open_all_seals(self) -> None:
        """For good. Call it between uses."""
        for seal in self._seals.values():
            seal.is_open = True
        self.may_seal, self._is_stale = False, True

    def holds(self, value: Any) -> bool:
        key = id(value)
        for region in self._regions:  # noqa: SIM110 (a generator would triple the time of a walk)
            if key in region.objects:
                return True
        return False

    def enters(self, value: Any) -> bool:
        return self._reach.enters(value)

    def instances(self) -> list[Any]:
        return [instance for region in self._regions for instance in region.instances]

    def holders(self) -> Iterator[Holder]:
        return (holder for region in self._regions for holder in region.holders)

    def generators(self) -> list[Pickled]:
        """The holders of random generators."""
        singles = (holder for region in self._regions for holder in region.singles)
        return [h for h in singles if type(h) is Pickled and not hasattr(h.target, "__next__")]

    def _refresh(self, roots: list[Any], shallow: Iterable[Any]) -> None:
        self._uses += 1
        self._changed_at |= {id(h.target): self._uses for h in self._changing_holders if h.has_changed()}
        quiet = [key for key, use in self._changed_at.items() if self._uses - use > _QUIET_USES]
        if len(quiet) > _MOST_QUIET:  # One call of `eval` changes every module once.
            self._is_stale = True
            for key in quiet:
                del self._changed_at[key]
        if not self._is_stale and are_identical(roots, self._roots):
            self._note_changing(changed := self._regions[0].changed())
            for holder in changed:
                holder.save()
        if self._is_stale or not are_identical(roots, self._roots):
            self._walk_everything(roots)
        del self._regions[1:]
        self._regions.append(recent := _Region())
        for holder in self._changing_holders:
            self._seal_large_attributes(holder)
            holder.save()
            recent.holders.append(holder)
        self._walk([child for holder in self._changing_holders for child in holder.children()], recent)
        recent.holders += [DictHolder(vars(owner), type(owner).__name__, owner) for owner in shallow]
        recent.close()
        # What has piled up in a growing list is quicker to check in the first region.
        self._is_stale = len(recent.objects) > len(self._regions[0].objects) // 8 + 256
        self.tensors.watch(self._regions[0].tensors | recent.tensors)

    def _note_changing(self, changed: list[Holder]) -> None:
        for holder in changed:
            if not isinstance(holder, Property):
                self._changed_at[id(holder.target)] = self._uses
            self._is_stale |= not isinstance(holder, Property) or holder.label == "__dict__"

    def _walk_everything(self, roots: list[Any]) -> None:
        self._roots, self._regions = roots, [region := _Region()]
        # Weights come first, so that no helper that refers to the model is taken for a large one.
        modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
        weights = [(name, t) for root in roots if isinstance(root, nn.Module) for name, t in _registered(root)]
        self._walk([*weights, *((type(root).__name__, root) for root in (*modules, *roots))], region, are_roots=True)
        self._changing_holders = [h for h in region.holders if id(h.target) in self._changed_at]
        self._changed_at = {id(h.target): self._changed_at[id(h.target)] for h in self._changing_holders}
        region.holders = [h for h in region.holders if id(h.target) not in self._changed_at]
        region.close()
        self._is_stale = False

    def _walk(self, found: Iterable[tuple[str, Any]], region: _Region, are_roots: bool = False) -> None:
        waiting: list[tuple[str, Any]] = []

        def note(candidates: Iterable[tuple[str, Any]], always: bool = False) -> None:
            for label, value in candidates:
                if type(value) not in ATOMS and not self.holds(value) and (always or self._reach.enters(value)):
                    region.objects[id(value)] = value
                    waiting.append((label, value))

        note(found, are_roots)
        while waiting:
            label, value = waiting.pop()
            holders = self._reach.holders(value, label)
            if isinstance(value, Tensor):
                region.tensors[value] = label
            if reach.has_attributes(value) and not self.holds(attributes := vars(value)):
                region.objects[id(attributes)] = attributes
                region.instances.append(value)
                holders.append(own := DictHolder(attributes, label, value))
                if self._seal_large_attributes(own):
                    own.save()
            region.holders += holders
            note((label, part) for part in reach.fixed_parts(value))
            for holder in holders:
                note(holder.children())

    def _seal_large_attributes(self, holder: Holder) -> bool:
        owner, has_sealed = getattr(holder, "instance", None), False
        if owner is None:
            return False
        for name, value in list(holder.target.items()):
            if type(value) in ATOMS or type(name) is not str or name in _REGISTRIES or (id(owner), name) in self._seals:
                continue
            if self.may_seal and self._is_large(value) and can_seal(owner, name):
                self._seals[id(owner), name] = seal = Seal(owner, name, self._open)
                seal.apply()
                has_sealed = True
        return has_sealed

    def _is_large(self, value: Any) -> bool:
        waiting, seen, size = [value], set(), 0
        while waiting and size <= _LARGE:
            value = waiting.pop()
            if id(value) not in seen and not self.holds(value) and self._reach.enters(value):
                seen.add(id(value))
                parts = [] if isinstance(value, type) else list(islice(reach.loose_parts(value), _LARGE + 1))
                size += len(parts) + reach.bytes_in(value) // _BYTES_AN_OBJECT
                waiting += parts
        return size > _LARGE

    def _open(self, seal: Seal) -> None:
        """The step is about to read this attribute. From now on it is watched like any other."""
        self._regions.append(region := _Region())
        with without_torch_functions():
            self._walk([(seal.name, seal.content)], region)
            region.close()
            self.tensors.add(region.tensors)
        self._is_stale = True


def _registered(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(), module.named_buffers())
