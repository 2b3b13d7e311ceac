"""Replaces attributes of other libraries' objects, and refuses if there is nothing to replace."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


def missing(what: str) -> RuntimeError:
    return RuntimeError(
        f"lightning_dp relies on {what}, which the installed library does not have. Install the versions of torch and "
        "Lightning that lightning_dp requires."
    )


def require(owner: Any, name: str) -> None:
    """Without this, setting a renamed attribute would succeed and have no effect."""
    if not hasattr(owner, name):
        raise missing(f"`{getattr(owner, '__name__', type(owner).__name__)}.{name}`")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an existing attribute another value for a while. On an instance, this bypasses `__setattr__`."""
    require(owner, name)
    own: Any = vars(owner)
    was_own, previous = name in own, own.get(name)
    is_class = isinstance(owner, type)  # The `vars` of a class are read-only.
    assign = partial(setattr, owner) if is_class else own.__setitem__
    assign(name, value)
    try:
        yield
    finally:
        if was_own:
            assign(name, previous)
        elif is_class:
            delattr(owner, name)
        else:
            own.pop(name, None)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """For a while, calls of an instance's method go to `wrapper`, with the original as its first argument."""
    require(owner, name)
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))
