"""The one error that every refusal raises, and the argument checks that raise it."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, ParamSpec

P = ParamSpec("P")


class PrivacyError(ValueError):
    """Something cannot be done correctly. The message names the cause and the remedy.

    Example:
        ```python
        try:
            trainer.fit(model, train_loader)
        except PrivacyError as refusal:
            print(refusal)
        ```
    """


class UnknownArgumentError(PrivacyError, TypeError):
    """A keyword that the constructor does not take."""


def require_number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    """Return `value` as a float, if it is a finite number within the given limits."""
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and math.isfinite(number := float(value))
        and (above is None or number > above)
        and (at_least is None or number >= at_least)
        and (below is None or number < below)
        and (at_most is None or number <= at_most)
    ):
        return number
    limits = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    wanted = " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)
    raise PrivacyError(f"`{name}` must be a finite number {wanted}".rstrip() + f", but is {value!r}.")


def require_integer(name: str, value: Any, *, at_least: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= at_least:
        return int(value)
    raise PrivacyError(f"`{name}` must be a whole number, at least {at_least}, but is {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise PrivacyError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


def suggests_arguments(init: Callable[P, None]) -> Callable[P, None]:
    """Make a constructor answer a misspelt keyword with what to write."""
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        for name in kwargs.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean `{close[0]}`? " if close else ""
            raise UnknownArgumentError(
                f"`{type(args[0]).__name__}` has no argument `{name}`. {hint}It takes {', '.join(known)}."
            )
        init(*args, **kwargs)

    return checked


def refuse_if(condition: object, message: str) -> None:
    if condition:
        raise PrivacyError(message)


def repr_of_call(instance: object) -> str:
    """The call that would make the object again. It must keep its constructor's arguments as attributes."""
    parameters = inspect.signature(type(instance)).parameters.values()
    values = ((p, getattr(instance, p.name, p.default)) for p in parameters)
    chosen = (f"{p.name}={value!r}" for p, value in values if repr(value) != repr(p.default))
    return f"{type(instance).__name__}({', '.join(chosen)})"
