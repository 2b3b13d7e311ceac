"""Tells other processes that a file's owner is still running. The system frees a lock when its process dies."""

import contextlib
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

# Long enough to outlast a process that is only looking.
_WAIT_SECONDS = 0.5


def lock_path(path: Path) -> Path:
    """A file of its own, since `path` gets replaced."""
    return path.with_name(f".{path.name.lstrip('.')}.lock")


def claim(path: Path) -> BaseFileLock | None:
    """None if it has an owner already."""
    lock = FileLock(lock_path(path), thread_local=False)
    try:
        lock.acquire(timeout=_WAIT_SECONDS)
    except Timeout:
        return None
    return lock


def let_go(lock: BaseFileLock) -> None:
    with contextlib.suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()


def is_claimed(path: Path) -> bool:
    if not lock_path(path).exists():
        return False
    try:
        with FileLock(lock_path(path), timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that cannot be written has no writer
        return False
