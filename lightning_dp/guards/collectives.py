"""Inside a step, an exchange between processes would mix their examples, or be mistaken for the step's all-reduce."""

import contextlib
from typing import Any, NoReturn

from torch import distributed

from lightning_dp._compat.torch_internals import redirect_collectives
from lightning_dp.errors import PrivacyError


def refusing_collectives() -> contextlib.AbstractContextManager[None]:
    has_others = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return redirect_collectives(_refuse) if has_others else contextlib.nullcontext()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise PrivacyError(
        "`training_step` exchanges values with other processes, as `self.all_gather` does, which would mix examples "
        "before they are clipped. Compute the loss from the batch alone. `self.log(sync_dist=True)` is allowed."
    )
