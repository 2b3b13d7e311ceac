"""Notes and warnings for the user. Of several processes, only the first speaks."""

import logging
import warnings

from torch import distributed

# Lightning's own, so that whoever quiets or redirects its notes does so with ours too.
_LOGGER = logging.getLogger("lightning.pytorch.utilities.rank_zero")


def inform(text: str) -> None:
    if _is_first_process():
        _LOGGER.info(text)


def warn(text: str) -> None:
    if _is_first_process():
        warnings.warn(text, stacklevel=2)


def _is_first_process() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0
