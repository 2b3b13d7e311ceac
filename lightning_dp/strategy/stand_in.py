"""The batch and outputs that callbacks are shown. Who was sampled is secret, so they hold placeholders."""

from typing import Any

from torch import Tensor

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.examples import flatten, rebuild
from lightning_dp.gradients.torch_internals import version
from lightning_dp.gradients.withheld import placeholder, withhold


class StandIn:
    def __init__(self, batch_of_one: Any, batch_size: int) -> None:
        leaves: list[Any] = []
        withheld = withhold(batch_of_one)
        # An object of the user's own class is withheld as None, and Lightning would skip such a batch.
        self._structure = flatten(placeholder((1,)) if withheld is None else withheld, leaves)
        self._leaves = [
            leaf.expand(batch_size, *leaf.shape[1:]) if isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) else leaf
            for leaf in leaves
        ]
        # Plain views count the same writes, and are quicker to ask.
        self._views = [leaf.as_subclass(Tensor) for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._versions = list(map(version, self._views))

    def batch(self) -> Any:
        return rebuild(self._structure, iter(self._leaves))

    def refuse_if_changed(self, batch: Any) -> None:
        leaves: list[Any] = []
        flatten(batch, leaves)
        if list(map(id, leaves)) != list(map(id, self._leaves)) or list(map(version, self._views)) != self._versions:
            raise PrivacyError(
                "`on_train_batch_start` changes the batch, but it sees only placeholders, so the change would be lost. "
                "Make it in `on_after_batch_transfer`, which runs on each example alone."
            )
