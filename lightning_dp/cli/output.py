"""Where a command's result goes. Each place is checked before the work, since ε is never paid back."""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

from lightning_dp.cli.usage_errors import UsageError

#: Ample for the logs, the JSON files and the HTML report of any command.
RECORDS_BYTES = 2**20


def require_room(name: str, folder: Path, size: int = RECORDS_BYTES, files: int = 1) -> None:
    """Refuse a folder, new or not, that cannot take that many files of `size` bytes. Nothing is left behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    needs = f"This needs a folder with {files * size / 1e6:,.1f} MB free"
    try:
        with tempfile.TemporaryFile(dir=nearest) as probe:
            # Real bytes meet a used-up quota, and the length meets a limit on the size of a file.
            probe.write(bytes(min(size, RECORDS_BYTES)))
            probe.truncate(size)
    except OSError as error:
        raise UsageError(f"{name} {folder} cannot be written to: {error.strerror}. {needs}.") from error
    if shutil.disk_usage(nearest).free < files * size:
        raise UsageError(f"{name} {folder} is on a disk that is too full. {needs}.")


def require_new_file(option: str, path: Path | None) -> None:
    """An empty file holds no result, so it counts as new."""
    if path is None:
        return
    if path.is_file() and not path.is_symlink() and not path.stat().st_size:
        path.unlink()
    if os.path.lexists(path):
        raise UsageError(f"{option} {path} already exists. Name another file.")
    if not path.parent.is_dir():
        raise UsageError(f"{option} {path} cannot be written: there is no folder {path.parent}.")
    path.touch(exist_ok=False)
    path.unlink()


def require_place(out: Path | None, size: int) -> None:
    """Refuse a new file, or with None standard output, that cannot take a result of `size` bytes."""
    if out is not None:
        out.touch(exist_ok=False)
        require_room("The folder", out.parent, size)
        out.unlink()
    elif sys.stdout is None:
        raise UsageError("Standard output is closed, so the result would be lost. Give --out FILE.")
    else:
        with contextlib.suppress(io.UnsupportedOperation):  # a stream in memory
            os.write(sys.stdout.fileno(), b"")  # raises if it takes no output


def create(path: Path, content: bytes) -> None:
    """Write a new file. If that fails, no part of it stays to pass for the whole."""
    file = path.open("xb")
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise


def write(text: str, out: Path | None) -> None:
    if out is None:
        sys.stdout.write(text)
        sys.stdout.flush()
    else:
        create(out, text.encode(errors="backslashreplace"))
        print(f"Wrote {out}", file=sys.stderr)


def write_paid(text: str, out: Path | None) -> None:
    """Write a result that has cost ε. If its place fails after all, it goes to standard error."""
    try:
        write(text, out)
    except (OSError, KeyboardInterrupt):
        print(f"The result could not be written. Its ε is spent, so here it is:\n{text}", file=sys.stderr, flush=True)
        raise
