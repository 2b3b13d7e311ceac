"""A write-ahead copy of the ledger beside the checkpoints, so that steps lost in a crash still count."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from filelock import BaseFileLock

from lightning_dp.accounting import journal_format, locks
from lightning_dp.accounting.ledger import Ledger
from lightning_dp.errors import PrivacyError
from lightning_dp.files import replacing

#: "fresh" until a checkpoint has been saved; "ended" once the fit has returned.
Stage = Literal["fresh", "saved", "ended"]

# The limit is set about this far ahead, so a power cut counts that many steps that were never taken.
_SYNC_SECONDS = 1.0


class JournalEntry(NamedTuple):
    """What a journal holds. `values` are those of the private means."""

    ledger: Ledger
    stage: str
    values: dict[str, list[float]]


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
        self._least = self._limit = self._synced_steps = ledger.steps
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
            if lock is None or (path.exists() and read_journal(path).ledger.steps > self._steps):
                raise PrivacyError(
                    f"Another process is training this run, and holds {path}. Stop it before you resume."
                )
            with replacing(path) as partial:
                partial.write_bytes(self._header(self._limit) + self._body)
            self._files[path] = path.open("r+b", buffering=0)
        except OSError as error:
            raise _unwritable(path, error) from error

    def write(self, stage: Stage | None = None) -> None:
        """Call it after booking a step, and before releasing it."""
        self.stage = stage or self.stage
        steps = self._steps
        if stage is not None:  # perhaps no step follows
            self._limit = steps
        must_sync = stage is not None or steps > self._limit or time.monotonic() - self._synced_at > _SYNC_SECONDS
        limit = self._next_limit(steps) if must_sync and stage is None else self._limit
        if must_sync:  # if the flush fails, the next write must try again
            self._limit = min(self._limit, limit)
        for path in [path for path in self._files if not path.exists()]:
            self._leave(path)
        for path in self._lasting - self._files.keys():
            self.keep_in(path.parent)
        for path, file in self._files.items():
            try:
                file.seek(0)
                file.write(self._header(limit))
                if must_sync:
                    os.fsync(file.fileno())
            except OSError as error:
                raise _unwritable(path, error) from error
        if must_sync:
            self._limit, self._synced_steps, self._synced_at = limit, steps, time.monotonic()

    @contextlib.contextmanager
    def counting_next_step(self) -> Iterator[None]:
        """For what must hear of a step after the journal, and before it is booked. A refusal takes the step back."""
        steps, plan = self._ledger.steps, self._ledger.plan
        self._least = steps if plan is None or plan.last_step == steps else steps + 1
        try:
            self.write()
            yield
        except PrivacyError:
            self._least = steps
            with contextlib.suppress(PrivacyError):
                self.write(self.stage)
            raise

    def close(self, has_ended: bool = False) -> None:
        # Every release is written down already, so a failure here must not cost the user the model.
        with contextlib.suppress(PrivacyError):
            self.write("ended" if has_ended else self.stage)
        self._lasting.clear()
        for path in list(self._locks):
            self._leave(path)

    @property
    def _steps(self) -> int:
        return max(self._ledger.steps, self._least)

    def _next_limit(self, steps: int) -> int:
        """At the pace since the last flush. Where a restart cannot be told from a kill, every step is flushed."""
        if journal_format.boot() is None or self._ledger.plan is None:
            return steps
        seconds = max(time.monotonic() - self._synced_at, _SYNC_SECONDS / 2, 1e-9)  # a few quick steps prove little
        limit = steps + int((steps - self._synced_steps) * _SYNC_SECONDS / seconds)
        return limit if self._ledger.plan.last_step is None else min(limit, self._ledger.plan.last_step)

    def _header(self, limit: int) -> bytes:
        return journal_format.header(self._steps, self.stage, limit, self._body)

    def _leave(self, path: Path) -> None:
        if file := self._files.pop(path, None):
            file.close()
        if lock := self._locks.pop(path, None):
            locks.let_go(lock)


def journal_path(folder: Path, ledger: Ledger) -> Path:
    return folder / journal_format.file_name(ledger.run_id)


def idle_journals(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("privacy-*.journal")) if not locks.is_claimed(path)]


def read_journal(path: Path) -> JournalEntry:
    state, stage = journal_format.read(path)
    return JournalEntry(Ledger.from_dict(state), stage, state.get("values", {}))


def _unwritable(path: Path, error: OSError) -> PrivacyError:
    return PrivacyError(
        f"The privacy journal cannot be written in {path.parent} ({error.strerror}), and nothing is released before "
        "it is written down. Make room there, or give `ModelCheckpoint` a `dirpath` that can be written."
    )
