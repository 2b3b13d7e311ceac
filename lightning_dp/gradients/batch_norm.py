"""Without this module, a model that release 0.1 froze and pickled would not load."""

from typing import Any


def _use_stored_statistics(module: Any, _: tuple) -> None:
    """A forward hook that keeps a BatchNorm layer in eval mode."""
    module.training = False
