"""The error that recipes raise for input they cannot use."""


class RecipeError(ValueError):
    """An argument or a data file cannot be used. The message names it, and says what is expected."""


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise RecipeError(f"`{name}` must be {expected}, but is {value!r}.")
