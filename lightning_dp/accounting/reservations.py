"""Sets a run's whole cost aside in its dataset's ledger, so that it never pays for a first part and is then refused.

A reservation is a small file beside the ledger. It counts only while its process lives, so a kill costs nothing.
"""

import contextlib
import gc
import glob
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from lightning_dp.accounting import locks
from lightning_dp.files import read_json, write_json

_own: dict[Path, BaseFileLock] = {}


def make(ledger: Path, name: str, terms: dict[str, Any]) -> None:
    path = _path(ledger, name)
    # A spawned process takes over a reservation whose lock its parent holds.
    if not locks.is_claimed(path) and (lock := locks.claim(path)):
        _own[path] = lock
    write_json(path, terms, indent=None)


def cancel(ledger: Path, name: str) -> None:
    path = _path(ledger, name)
    with contextlib.suppress(OSError):
        path.unlink()
    if lock := _own.pop(path, None):
        locks.let_go(lock)


def of_others(ledger: Path, name: str | None) -> list[dict[str, Any]]:
    own = _path(ledger, name) if name else None
    if _own.keys() - {own}:
        gc.collect()  # a Trainer that a notebook has dropped cancels its reservation when it is collected
    found = []
    for path in sorted(ledger.parent.glob(f".{glob.escape(ledger.name)}.{'?' * 32}.reserved")):
        if path != own and locks.is_claimed(path):
            with contextlib.suppress(FileNotFoundError):  # it has just been cancelled
                found.append(read_json(path))
    return found


def _path(ledger: Path, name: str) -> Path:
    return ledger.with_name(f".{ledger.name}.{name}.reserved")
