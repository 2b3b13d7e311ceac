"""The batch and outputs that callbacks are shown. Who was sampled is secret, so they hold placeholders."""

from typing import Any

from torch import Tensor

from lightning_dp._compat.torch_internals import version
from lightning_dp.engine.trees import flatten, leaves_of, map_leaves, rebuild
from lightning_dp.engine.withheld import placeholder, withhold_leaf
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_harm.made_up import is_part_of_example
from lightning_dp.guards.no_trace.holders import are_identical


class StandIn:
    """A batch of placeholders at the expected size, which notices if a hook changes it."""

    def __init__(self, batch_of_one: Any, batch_size: int) -> None:
        leaves: list[Any] = []
        withheld = map_leaves(withhold_leaf, batch_of_one, is_part_of_example)
        # A compiled object is withheld as None, and Lightning would skip such a batch.
        self._structure = flatten(placeholder((1,)) if withheld is None else withheld, leaves, is_part_of_example)
        self._leaves = [
            leaf.expand(batch_size, *leaf.shape[1:]) if isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) else leaf
            for leaf in leaves
        ]
        # Plain views count the same writes, and are quicker to ask.
        self._views = [leaf.as_subclass(Tensor) for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._versions = list(map(version, self._views))

    def batch(self) -> Any:
        batch = rebuild(self._structure, iter(self._leaves))
        self._shown = leaves_of(batch, _is_container)
        return batch

    def refuse_if_changed(self, batch: Any) -> None:
        is_same = are_identical(leaves_of(batch, _is_container), self._shown)
        if not is_same or list(map(version, self._views)) != self._versions:
            raise PrivacyError(
                "`on_train_batch_start` changes the batch, but it sees only placeholders, so the change would be lost. "
                "Make it in `on_after_batch_transfer`, which runs on each example alone."
            )


def _is_container(value: Any) -> bool:
    return is_part_of_example(value) and not isinstance(value, Tensor)
