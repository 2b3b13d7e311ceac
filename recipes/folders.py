"""Looks into the folder that a user names."""

from collections.abc import Callable
from pathlib import Path

from .errors import RecipeError

SYSTEM_FILES = ("__macosx", "desktop.ini", "thumbs.db")


def visible_entries(folder: Path) -> list[Path]:
    """The files and subfolders by name, without those that the system leaves there."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name.casefold() not in SYSTEM_FILES]


def find_one(folder: Path, kind: str, is_wanted: Callable[[Path], bool]) -> Path | None:
    """The wanted entry, if there is one. Two are refused, as two of that `kind`."""
    found = list(filter(is_wanted, visible_entries(folder)))
    if len(found) > 1:
        both = f"{found[0].name} and {found[1].name}"
        raise RecipeError(f"{folder} must hold one {kind}, but holds both {both}. Give the path of the one to use.")
    return found[0] if found else None
