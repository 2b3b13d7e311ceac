"""The error that recipes raise for input they cannot use."""

from lightning_dp.tables import InputError

RecipeError = InputError


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise RecipeError(f"`{name}` must be {expected}, but is {value!r}.")
