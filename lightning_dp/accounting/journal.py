"""A write-ahead copy of the ledger beside the checkpoints, so that steps lost in a crash still count.

The file is a header line, `STEPS STAGE CHECKSUM`, and then the ledger as JSON. Only the header changes during a fit.
It is short and of fixed length, so one write replaces it whole, and a kill cannot tear it.
"""

import contextlib
import json
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from filelock import BaseFileLock

from lightning_dp.accounting import locks
from lightning_dp.accounting.ledger import Ledger
from lightning_dp.errors import PrivacyError

#: "fresh" until a checkpoint has been saved; "ended" once the fit has returned.
Stage = Literal["fresh", "saved", "ended"]

# A write survives the process at once. To survive the machine too, it is flushed to disk this often.
_SYNC_SECONDS = 1.0


class Entry(NamedTuple):
    ledger: Ledger
    stage: str
    values: dict[str, list[float]]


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


class Journal:
    """Keeps a ledger's step count on disk, in any number of folders. Raises `PrivacyError` where it cannot.

    `values` are those of the private means, so that a resume gets them back and need not draw them again.
    """

    def __init__(self, ledger: Ledger, stage: Stage, values: Mapping[str, list[float]] | None = None) -> None:
        self._ledger, self.stage = ledger, stage
        self._body = json.dumps(ledger.to_dict() | {"values": values or {}}).encode()
        self._files: dict[Path, BinaryIO] = {}
        self._locks: dict[Path, BaseFileLock] = {}
        self._lasting: set[Path] = set()
        self._synced_at = time.monotonic()

    def keep_in(self, folder: Path, is_lasting: bool = False) -> None:
        """A lasting copy is written again if it is deleted. Any other may have been in a temporary folder."""
        path = journal_path(folder, self._ledger)
        if is_lasting:
            self._lasting.add(path)
        if path in self._files and path.exists():
            return
        self._leave(path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if lock := locks.claim(path):
                self._locks[path] = lock
            # If it is ahead, the other process went on after this one had read it, and has stopped since.
            if lock is None or (path.exists() and read_journal(path).ledger.steps > self._ledger.steps):
                raise PrivacyError(
                    f"Another process is training this run, and holds {path}. Stop it before you resume."
                )
            with replacing(path) as partial:
                partial.write_bytes(_header(self._ledger.steps, self.stage, self._body) + self._body)
            self._files[path] = path.open("r+b", buffering=0)
        except OSError as error:
            raise _unwritable(path, error) from error

    def write(self, stage: Stage | None = None) -> None:
        """Call it after booking a step, and before releasing it."""
        self.stage = stage or self.stage
        must_sync = stage is not None or time.monotonic() - self._synced_at > _SYNC_SECONDS
        for path in [path for path in self._files if not path.exists()]:
            self._leave(path)
        for path in self._lasting - self._files.keys():
            self.keep_in(path.parent)
        for path, file in self._files.items():
            try:
                file.seek(0)
                file.write(_header(self._ledger.steps, self.stage, self._body))
                if must_sync:
                    os.fsync(file.fileno())
                    self._synced_at = time.monotonic()
            except OSError as error:
                raise _unwritable(path, error) from error

    def close(self, has_ended: bool = False) -> None:
        # Every release is written down already, so a failure here must not cost the user the model.
        with contextlib.suppress(PrivacyError):
            self.write("ended" if has_ended else self.stage)
        self._lasting.clear()
        for path in list(self._locks):
            self._leave(path)

    def _leave(self, path: Path) -> None:
        if file := self._files.pop(path, None):
            file.close()
        if lock := self._locks.pop(path, None):
            locks.let_go(lock)


def journal_path(folder: Path, ledger: Ledger) -> Path:
    return folder / f"privacy-{''.join(filter(str.isalnum, ledger.run_id))}.journal"


def idle_journals(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("privacy-*.journal")) if not locks.is_claimed(path)]


def read_journal(path: Path) -> Entry:
    header, _, body = path.read_bytes().partition(b"\n")
    fields = re.fullmatch(rb"(\d+) ([a-z]+) \w+", header)
    if fields is None or header + b"\n" != _header(int(fields[1]), fields[2].decode(), body):
        raise PrivacyError(
            f"The privacy journal {path} is damaged, so the steps taken since the last checkpoint are unknown. "
            "Restore it from a backup. If you delete it, those steps are left out of ε."
        )
    state = json.loads(body) | {"steps": int(fields[1])}
    return Entry(Ledger.from_dict(state), fields[2].decode(), state.get("values", {}))


def _header(steps: int, stage: str, body: bytes) -> bytes:
    fields = f"{steps:016d} {stage}".encode()
    return b"%s %08x\n" % (fields, zlib.crc32(fields + body))


def _unwritable(path: Path, error: OSError) -> PrivacyError:
    return PrivacyError(
        f"The privacy journal cannot be written in {path.parent} ({error.strerror}), and nothing is released before "
        "it is written down. Make room there, or give `ModelCheckpoint` a `dirpath` that can be written."
    )
