"""What the readers of ratings and of catalogues share: finding a file, its lines, its columns, and ids."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_dp.tables.records import Row, check_size, column_key
from lightning_dp.tables.spellings import NOT_AN_ID

from ..errors import RecipeError

MAX_BYTES = 1_000_000_000
ITEM_COLUMNS = ("item", "item_id", "movie", "movie_id", "video", "video_id", "product", "product_id")


def find_in(folder: Path, names: Sequence[str]) -> Path | None:
    """The file that has one of `names`, in any letter case."""
    found = sorted(file for file in folder.iterdir() if file.name.casefold() in names)
    if len(found) > 1:
        raise RecipeError(f"{folder} holds both {found[0].name} and {found[1].name}. Give the path of the file to use.")
    return found[0] if found else None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. MovieLens has titles in Latin-1, which do no harm as escapes."""
    try:
        check_size(path, path.stat().st_size, MAX_BYTES)
        with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
            for number, line in enumerate(file, start=1):
                if line.strip(" \t\n,;|:"):
                    yield number, line.strip()
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from error


def find_column(where: Row, header: Sequence[str], names: Sequence[str], remedy: str) -> int | None:
    keys = set(map(column_key, names))
    found = [index for index, name in enumerate(header) if column_key(name) in keys]
    if len(found) > 1:
        raise where.error(f"either `{header[found[0]]}` or `{header[found[1]]}` could be meant. {remedy}")
    return found[0] if found else None


def check_id(where: Row, kind: str, text: str) -> None:
    if NOT_AN_ID.fullmatch(text):
        raise where.error(f"the {kind} id is {text!r}, so it is missing or was rounded. Export ids in full, as text.")
