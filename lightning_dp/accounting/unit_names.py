"""When two ε protect the same unit, so that they add up."""

ROW = "row"
#: For a release that groups rows by an id, and has no name for what the id stands for.
PERSON = "person"


def is_same_unit(first: str | None, second: str | None) -> bool:
    """Names must agree, since a "user" may be a household of "patients". None is unknown, and is taken on trust."""
    if first is None or second is None:
        return True
    names = {first.strip().casefold(), second.strip().casefold()}
    return len(names) == 1 or (PERSON in names and ROW not in names)
