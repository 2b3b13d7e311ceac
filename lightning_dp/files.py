"""Stored files: written whole or not at all, marked with the version of their format, and refused if damaged."""

import contextlib
import errno
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from lightning_dp.errors import PrivacyError, require_integer

T = TypeVar("T")
JsonObject = dict[str, Any]

#: No record of ours comes near this size, and a larger file could exhaust the memory.
MOST_BYTES = 256 * 2**20
_RESTORE = "Restore the file as it was written."


class UnreadableError(PrivacyError):
    """A stored record is damaged, or was written by a newer release."""


@dataclass(frozen=True)
class Format:
    """One kind of stored record: a JSON file, or a dict inside a checkpoint."""

    #: The version that this release writes. It reads every version from 1 to this one.
    version: int
    #: What the user should know and do if a record is damaged.
    remedy: str = _RESTORE
    #: `migrations[n]` turns version n into version n + 1. A version with no entry needs no change.
    migrations: Mapping[int, Callable[[JsonObject], JsonObject]] = field(default_factory=dict)

    def stamp(self, fields: JsonObject) -> JsonObject:
        return {"version": self.version, **fields}

    def load(self, stored: Any, build: Callable[[JsonObject], T], name: object) -> T:
        """Bring `stored` up to the current version, and give it to `build`. `name` begins the message of a refusal."""
        with refusing_damage(name, self.remedy):
            version = require_integer("version", stored["version"], at_least=1)
            if version > self.version:
                raise UnreadableError(
                    f"{name} has format {version}, which is newer than this lightning-dp reads (up to {self.version}). "
                    "Upgrade lightning-dp."
                )
            for older in range(version, self.version):
                if older in self.migrations:
                    stored = self.migrations[older](stored)
            return build(stored)

    def read(self, path: Path, build: Callable[[JsonObject], T]) -> T:
        return self.load(read_json(path, self.remedy), build, path)


@contextlib.contextmanager
def refusing_damage(name: object, remedy: str = _RESTORE, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn the errors that malformed content causes into one refusal, with the cause and the remedy."""
    malformed: tuple[type[Exception], ...] = (AttributeError, KeyError, RecursionError, TypeError, ValueError, *also)
    try:
        yield
    except UnreadableError:
        raise
    except malformed as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UnreadableError(f"{name} is damaged ({cause}). {remedy}") from error


def require_small(path: Path) -> None:
    if path.stat().st_size > MOST_BYTES:
        raise UnreadableError(f"{path} is over {MOST_BYTES >> 20} MiB, the most that is read. Check the path.")


def read_json(path: Path, remedy: str = _RESTORE) -> JsonObject:
    require_small(path)
    with refusing_damage(path, remedy):
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise TypeError("it is not a JSON object")
        return fields


def json_text(content: Any, indent: int | None = 2) -> str:
    """Strict JSON, which has no infinity or NaN. They are written as null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json_text(content, indent) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the yielded path. Whenever the process dies, `path` is the old file or the whole new one."""
    partial = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _flush_folder(path.parent)


def _flush_folder(folder: Path) -> None:
    """A file's new name survives a power cut only after this."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
                raise
        finally:
            os.close(descriptor)
