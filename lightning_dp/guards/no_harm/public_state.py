"""No harm: state that a model builds lazily or advances by itself moves in one pass on made-up input, once a step.

That pass sees no record, so all that it writes is safe to keep. What it computes from its batch would only mislead,
so that part becomes a placeholder, and code that collects outputs keeps running.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from lightning_dp import messages
from lightning_dp.engine.trees import flatten, rebuild
from lightning_dp.engine.withheld import withhold, withhold_leaf
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_harm.dependence import WriteDependence, is_new_in, judge, writes_by_place
from lightning_dp.guards.no_harm.made_up import MadeUp
from lightning_dp.guards.no_harm.made_up_step import Failed, MadeUpStep
from lightning_dp.guards.no_trace.guard import StateGuard
from lightning_dp.guards.no_trace.holders import ABSENT, DictHolder, Fields, Holder, ListHolder, Write
from lightning_dp.guards.no_trace.seals import Seal
from lightning_dp.guards.no_trace.tensors import TensorCopy


class PublicState:
    """Advances the model's state on made-up input, and puts placeholders where it would depend on a batch."""

    def __init__(self, guard: StateGuard, step: MadeUpStep, batch: Callable[[], Any], others: list[MadeUp]) -> None:
        """`batch` gives the made-up input, and `others` are more of them to compare it with."""
        self._guard, self._snapshot, self._step = guard, guard.snapshot, step
        self._batch, self._others = batch, others
        self._verdicts: dict[Hashable, WriteDependence] | None = None
        #: By id, objects whose attributes work only together, and not with placeholders. They are left as they were.
        self._frozen: set[int] = set()
        #: Each placeholder that stands for an attribute or an item, as the write that puts it there.
        self._placeholders: dict[Hashable, Write] = {}
        #: Whether a pass on made-up input has ever changed anything.
        self.is_active = False
        #: The attributes that have been given placeholders.
        self.withheld_names: set[str] = set()

    @contextlib.contextmanager
    def without_placeholders(self) -> Iterator[None]:
        """Inside a step, attributes have their last public value, so that no gradient is computed from a NaN."""
        self._placeholders = {place: w for place, w in self._placeholders.items() if w.holder.holds(w.key, w.after)}
        _restore_public_values(self._placeholders)
        try:
            yield
        finally:
            for write in self._placeholders.values():
                if write.holder.holds(write.key, write.before):
                    write.holder.assign(write, write.after)

    def settle(self, is_thorough: bool = True) -> None:
        """Learn which writes depend on the batch, and refuse those that would be saved. It changes nothing.

        Unless `is_thorough`, a step that writes nothing on one input is taken to write nothing on the others.
        """
        if not is_thorough:
            with self._step.undone():
                if not self._writes(0):
                    return
        verdicts = judge(self._step, self._snapshot, self._others, self._batch)
        for verdict in verdicts.values():
            if verdict.depends_on_batch and self._guard.is_registered(verdict.write.holder):
                raise writes_to_the_model(self._guard, verdict.write)
        earlier = {p: v for p, v in (self._verdicts or {}).items() if self._snapshot.holds(v.write.owner)}
        self._verdicts = earlier | verdicts
        self.is_active |= bool(verdicts)
        from_batch = [verdict.write for verdict in verdicts.values() if verdict.depends_on_batch]
        attributes = {id(write.owner) for write in from_batch if write.holder.has_attributes}
        if attributes - self._frozen and not self._survives_placeholders():
            self._frozen |= attributes
        elif attributes - self._frozen and self._spoils_evaluation():
            self._frozen |= attributes
            names = ", ".join(sorted({f"`{write.name}`" for write in from_batch if write.holder.has_attributes}))
            messages.warn(
                f"The model reads in eval mode what `training_step` computes from its batch ({names}). That would "
                "record private data, so it keeps its present value. Estimate it with `lightning_dp.private_mean`."
            )

    def advance(self, seed: int, only_registered: bool = False) -> None:
        """Make the pass, and keep what it writes. If it fails, the state stays as it is."""
        try:
            writes = self._writes(seed)
            if self._verdicts is None or not writes.keys() <= self._verdicts.keys():
                self._snapshot.restore()
                self.settle()
                writes = self._writes(seed)
        except Failed:
            self._snapshot.restore()
            return
        if only_registered:
            for holder in {w.holder for w in writes.values() if not self._guard.is_registered(w.holder)}:
                holder.restore()
        else:
            self._placeholders |= self._withhold(writes)

    def _writes(self, seed: int) -> dict[Hashable, Write]:
        self._step.run(self._batch(), seed, is_proven=True)
        return dict(writes_by_place(self._snapshot))

    def _withhold(self, writes: dict[Hashable, Write]) -> dict[Hashable, Write]:
        """Replace what depends on the batch. Returns the placeholders that took an attribute's or an item's place."""
        assert self._verdicts is not None
        replacements = []
        for place, write in writes.items():
            verdict = self._verdicts.get(place)
            if id(write.owner) in self._frozen:
                write.holder.assign(write, write.before)
            elif verdict and verdict.depends_on_batch:
                replacements += self._replacements(write, verdict)
        for place, verdict in self._verdicts.items():  # This batch may have added nothing to a running total.
            write = verdict.write
            if place not in writes and verdict.is_conditional and id(write.owner) not in self._frozen:
                before = write.holder.get(write.key) if write.before is not ABSENT else None
                if type(before) in (int, float):
                    replacements.append(write._replace(before=before, after=withhold(before)))
        for write in replacements:
            write.holder.assign(write, write.after)
            self.withheld_names.add(write.name)
        return {write.place: write for write in replacements if not _is_collected(write)}

    def _replacements(self, write: Write, verdict: WriteDependence) -> list[Write]:
        holder = write.holder
        is_new_key = verdict.is_conditional and write.before is ABSENT and isinstance(holder, Fields)
        needs_old_value = is_new_key or write.after is ABSENT or type(write.after) is bool
        if isinstance(holder, Fields | ListHolder) and not needs_old_value:
            before = write.before.content if type(write.before) is Seal else write.before
            return [write._replace(before=before, after=self._with_placeholders(write.after, verdict))]
        holder.assign(write, write.before)
        if isinstance(holder, TensorCopy) and holder.target.numel() == 1:  # A running total that is added to in place.
            return list(self._in_place_of(holder.target))
        return []

    def _with_placeholders(self, value: Any, verdict: WriteDependence) -> Any:
        leaves: list[Any] = []
        structure = flatten(value, leaves, is_new_in(self._snapshot))
        chosen = verdict.leaves if len(verdict.leaves) == len(leaves) else [True] * len(leaves)
        return rebuild(structure, (withhold_leaf(leaf) if c else leaf for leaf, c in zip(leaves, chosen, strict=True)))

    def _in_place_of(self, tensor: Tensor) -> Iterator[Write]:
        for holder in self._snapshot.holders():
            if isinstance(holder, DictHolder) and any(item is tensor for item in holder.saved):
                keys = (key for key, item in holder.fields().items() if item is tensor)
                yield from (Write(holder, holder.target, key, tensor, withhold(tensor)) for key in keys)

    def _survives_placeholders(self) -> bool:
        """Whether the model still runs with them, and with the last public values. A cache may do neither."""
        for uses_public_values in (False, True):
            with contextlib.suppress(Failed), self._step.undone():
                placeholders = self._try_placeholders()
                if uses_public_values:
                    _restore_public_values(placeholders)
                if not math.isnan(self._step.loss(self._batch())):
                    continue
            return False
        return True

    def _spoils_evaluation(self) -> bool:
        """Whether the placeholders turn a loss in eval mode into NaN, as a running statistic's would."""
        losses = []
        for prepare in (self._try_placeholders, lambda: None):
            with contextlib.suppress(Failed), self._step.undone():
                prepare()
                for module in self._guard.model.modules():
                    module.training = False
                losses.append(self._step.loss(self._batch()))
        return list(map(math.isnan, losses)) == [True, False]

    def _try_placeholders(self) -> dict[Hashable, Write]:
        names, placeholders = set(self.withheld_names), self._withhold(self._writes(0))
        self.withheld_names = names
        return placeholders


def _restore_public_values(placeholders: dict[Hashable, Write]) -> None:
    for write in placeholders.values():
        write.holder.assign(write, write.before)


def _is_collected(write: Write) -> bool:
    """An item that was added to a container stays in it."""
    return write.before is ABSENT and not write.holder.has_attributes


def writes_to_the_model(guard: StateGuard, write: Write) -> PrivacyError:
    holder: Holder = write.holder
    tensor = holder.target if isinstance(holder, TensorCopy) else write.before
    named = (*guard.model.named_buffers(), *guard.model.named_parameters())
    name = next((name for name, candidate in named if candidate is tensor), write.key)
    return PrivacyError(
        f"`training_step` writes to `{name}`, which would record private data without noise. Stop updating it in "
        "training: `lightning_dp.fix_model(model)` does that for normalisation layers, and "
        "`lightning_dp.private_mean` estimates a statistic privately."
    )
