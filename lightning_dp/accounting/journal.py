"""A write-ahead copy of the ledger beside the checkpoints, so that steps lost in a crash still count.

The file is a header line, `STEPS STAGE CHECKSUM`, and then the ledger as JSON. Only the header changes during a fit.
It is short and of fixed length, so one write replaces it whole, and a kill cannot tear it.
"""

import contextlib
import json
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from lightning_dp.accounting.ledger import Ledger
from lightning_dp.errors import PrivacyError

#: "fresh" until a checkpoint has been saved; "ended" once the fit has returned, or raised an error of its own.
Stage = Literal["fresh", "saved", "ended"]

# A write survives the process at once. To survive the machine too, it is flushed to disk this often.
_SYNC_SECONDS = 1.0


class Entry(NamedTuple):
    ledger: Ledger
    stage: str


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
    """Keeps a planned ledger's step count on disk, in any number of folders."""

    def __init__(self, ledger: Ledger, stage: Stage) -> None:
        self._ledger, self._stage = ledger, stage
        self._body = json.dumps(ledger.to_dict()).encode()
        self._files: dict[Path, BinaryIO] = {}
        self._synced_at = time.monotonic()

    def keep_in(self, folder: Path) -> None:
        if folder in self._files:
            return
        path = journal_path(folder, self._ledger)
        # If it is ahead, the other process went on after this one had read it, and has stopped since.
        if path.exists() and (_is_in_use(path) or read_journal(path).ledger.steps > self._ledger.steps):
            raise PrivacyError(f"Another process is training this run, and holds {path}. Stop it before you resume.")
        with replacing(path) as partial:
            partial.write_bytes(_header(self._ledger.steps, self._stage, self._body) + self._body)
        self._files[folder] = path.open("r+b", buffering=0)
        _lock(self._files[folder])

    def write(self, stage: Stage | None = None) -> None:
        """Call it after booking a step, and before releasing it."""
        self._stage = stage or self._stage
        must_sync = stage is not None or time.monotonic() - self._synced_at > _SYNC_SECONDS
        for file in self._files.values():
            file.seek(0)
            file.write(_header(self._ledger.steps, self._stage, self._body))
            if must_sync:
                os.fsync(file.fileno())
                self._synced_at = time.monotonic()

    def close(self, was_killed: bool = False) -> None:
        self.write(self._stage if was_killed else "ended")
        while self._files:
            self._files.popitem()[1].close()


def journal_path(folder: Path, ledger: Ledger) -> Path:
    return folder / f"privacy-{''.join(filter(str.isalnum, ledger.run_id))}.journal"


def idle_journals(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("privacy-*.journal")) if not _is_in_use(path)]


def read_journal(path: Path) -> Entry:
    header, _, body = path.read_bytes().partition(b"\n")
    fields = re.fullmatch(rb"(\d+) ([a-z]+) \w+", header)
    if fields is None or header + b"\n" != _header(int(fields[1]), fields[2].decode(), body):
        raise PrivacyError(
            f"The privacy journal {path} is damaged, so the steps taken since the last checkpoint are unknown. "
            "Restore it from a backup. If you delete it, those steps are left out of ε."
        )
    return Entry(Ledger.from_dict(json.loads(body) | {"steps": int(fields[1])}), fields[2].decode())


def _header(steps: int, stage: str, body: bytes) -> bytes:
    fields = f"{steps:016d} {stage}".encode()
    return b"%s %08x\n" % (fields, zlib.crc32(fields + body))


def _lock(file: BinaryIO) -> bool:
    """False if another process holds the file. The lock ends with its process, and loader workers do not inherit it."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # a file system with no locks
            pass
    return True


def _is_in_use(path: Path) -> bool:
    with contextlib.suppress(PermissionError), path.open("r+b") as file:
        return not _lock(file)
    return False
