"""The user's side of a step: the batch-transfer hooks and `training_step`."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_dp._compat.lightning_internals import batch_hook
from lightning_dp.engine.engine import Group
from lightning_dp.engine.squeezing import KeepFirstAxis
from lightning_dp.engine.trees import is_record, map_leaves


class UserStep:
    """The hooks can mix examples, so they run inside the isolation together with `training_step`."""

    def __init__(self, trainer: Trainer, training_step: Callable[..., Any]) -> None:
        self._training_step = training_step
        self._convert = trainer.precision_plugin.convert_input
        self._device = trainer.strategy.root_device
        self._before = batch_hook(trainer, "on_before_batch_transfer")
        self._transfer = batch_hook(trainer, "transfer_batch_to_device")
        self._after = batch_hook(trainer, "on_after_batch_transfer")
        takes_index = is_param_in_hook_signature(trainer.lightning_module.training_step, "batch_idx", min_args=2)
        #: What `training_step` takes after the batch.
        self.arguments: tuple[Any, ...] = (0,) if takes_index else ()
        #: Whether a bare `squeeze()` spares the first axis. Settled before step 1.
        self.keeps_first_axis = False

    def ready(self, examples: Group) -> Group:
        """Do for all examples at once what involves no user code."""
        examples = examples.map_tensors(self._convert)
        return examples if self._before or self._transfer else examples.map_tensors(self._move)

    def __call__(self, batch: Any, is_mapped: bool) -> Any:
        with KeepFirstAxis() if self.keeps_first_axis else contextlib.nullcontext():
            return self._training_step(self._transferred(batch, is_mapped), *self.arguments)

    def on_plain_batch(self, batch: Any) -> Any:
        return self(batch, is_mapped=False)

    def _transferred(self, batch: Any, is_mapped: bool) -> Any:
        if not is_mapped:
            batch = _applied(self._convert, batch)
        if self._before:
            batch = self._before(batch, 0)
        if self._transfer:
            batch = self._transfer(batch, self._device, 0)
        elif not is_mapped:
            batch = _applied(partial(move_data_to_device, device=self._device), batch)
        elif self._before:  # Lightning's own transfer would look at every string
            batch = map_leaves(self._move, batch)
        return self._after(batch, 0) if self._after else batch

    def _move(self, leaf: Any) -> Any:
        return (
            leaf.to(self._device, non_blocking=self._device.type == "cuda") if issubclass(type(leaf), Tensor) else leaf
        )


def _applied(change: Callable[[Any], Any], batch: Any) -> Any:
    """To each leaf, since Lightning would drop a container's attributes. An object with a `to` method moves itself."""
    return map_leaves(change, batch, lambda value: is_record(value) and not hasattr(value, "to"))
