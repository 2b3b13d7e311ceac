"""Where a command's result goes: standard output, or a new file."""

import os
import sys
from pathlib import Path

from lightning_dp.cli.errors import UsageError


def require_new_file(option: str, path: Path | None) -> None:
    """Call this before the work, so that no result is made and then lost."""
    if path is None:
        return
    if os.path.lexists(path):
        raise UsageError(f"{option} {path} already exists. Name another file.")
    if not path.parent.is_dir():
        raise UsageError(f"{option} {path} cannot be written: there is no folder {path.parent}.")
    path.touch(exist_ok=False)
    path.unlink()


def write(text: str, out: Path | None) -> None:
    if out is None:
        sys.stdout.write(text)
        return
    with out.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
    print(f"Wrote {out}", file=sys.stderr)
