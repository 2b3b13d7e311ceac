"""How a failure reaches the person at the terminal."""

import re

# Named, since importing them would load torch.
OTHER_REFUSALS = ("ArgumentError", "MisconfigurationException")
# For an optional value, jsonargparse buries the one useful line in an account of every type that it tried.
TYPE_SEARCH = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Expected a (path but|<class '(NoneType|str)'>)"
    r"|Problem with given class_path|Given value( type:|: (Namespace|NestedArg|\[|\{))"
    r"|Not a valid subclass|Subclass types expect|a class path|a dict with"
)


class UsageError(ValueError):
    """The command cannot do what was asked. The message says what to change."""


def describe(error: Exception) -> str:
    """Refusals explain themselves. Anything else also gets its type, and the way to see where it came from."""
    if not isinstance(error, ValueError | OSError) and type(error).__name__ not in OTHER_REFUSALS:
        return f"{type(error).__name__}: {error}\nAdd --traceback to see where this was raised."
    lines = (line.strip().removeprefix("- ") for line in str(error).splitlines())
    useful = dict.fromkeys(line for line in lines if line and not TYPE_SEARCH.match(line))
    return "\n  ".join(useful) or str(error)
