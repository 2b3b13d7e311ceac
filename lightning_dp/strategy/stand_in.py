"""The batch that callbacks and batch hooks are shown. Who was sampled is secret, so it holds placeholders."""

from typing import Any

from torch import Tensor

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.examples import flatten, rebuild
from lightning_dp.gradients.torch_internals import version
from lightning_dp.gradients.withheld import withhold


class StandIn:
    def __init__(self, batch_of_one: Any, batch_size: int) -> None:
        leaves: list[Any] = []
        self._structure = flatten(withhold(batch_of_one), leaves)
        self._leaves = [
            leaf.expand(batch_size, *leaf.shape[1:]) if isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) else leaf
            for leaf in leaves
        ]
        self._marks = _marks(self._leaves)

    def batch(self) -> Any:
        return rebuild(self._structure, iter(self._leaves))

    def refuse_if_changed(self, batch: Any) -> None:
        leaves: list[Any] = []
        flatten(batch, leaves)
        if _marks(leaves) != self._marks:
            raise PrivacyError(
                "`on_train_batch_start` changes the batch, but it sees only placeholders, so the change would be lost. "
                "Make it in `on_after_batch_transfer`, which runs on each example alone."
            )


def _marks(leaves: list[Any]) -> list[tuple[int, int]]:
    return [(id(leaf), version(leaf) if isinstance(leaf, Tensor) else 0) for leaf in leaves]
