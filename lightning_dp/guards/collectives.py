"""Inside a step, an exchange between processes would mix their examples, or be mistaken for the step's all-reduce."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import distributed

from lightning_dp._compat.torch_internals import replaced
from lightning_dp.errors import PrivacyError

_FAMILIES = ("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather", "reduce", "scatter")
_COLLECTIVES = [name for name in vars(distributed) if name.startswith(_FAMILIES) and name != "reduce_op"]


@contextlib.contextmanager
def refusing_collectives() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            for name in _COLLECTIVES:
                stack.enter_context(replaced(distributed, name, _refuse))
        yield


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise PrivacyError(
        "`training_step` exchanges values with other processes, as `self.all_gather` does, which would mix examples "
        "before they are clipped. Compute the loss from the batch alone. `self.log(sync_dist=True)` is allowed."
    )
