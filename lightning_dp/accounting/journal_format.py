"""The bytes of a journal.

The file is a header line, `STEPS STAGE LIMIT BOOT CHECKSUM`, and then the ledger as JSON. Only the header changes
during a fit. It is short and of fixed length, so one write replaces it whole, and a kill cannot tear it.

A write survives the process at once, but a power cut only if it is flushed, which is too slow for every step. So no
step is taken beyond a LIMIT that has been flushed. Until the machine restarts (BOOT), STEPS is exact. After that, or
on another machine, LIMIT counts. Formats 1 and 2 have neither field.
"""

import functools
import json
import re
import zlib
from pathlib import Path
from typing import Any

from lightning_dp.files import UnreadableError


def file_name(run_id: str) -> str:
    return f"privacy-{''.join(filter(str.isalnum, run_id))}.journal"


def header(steps: int, stage: str, limit: int, body: bytes) -> bytes:
    fields = f"{steps:016d} {stage} {max(steps, limit):016d} {boot() or 0:08x}".encode()
    return b"%s %s\n" % (fields, _checksum(fields, body))


def read(path: Path) -> tuple[dict[str, Any], str]:
    """The ledger's fields, with the number of steps that counts, and the stage."""
    first_line, _, body = path.read_bytes().partition(b"\n")
    fields = re.fullmatch(rb"((\d+) ([a-z]+)(?: (\d+) ([0-9a-f]+))?) (\w+)", first_line)
    if fields is None or fields[6] != _checksum(fields[1], body):
        raise UnreadableError(
            f"The privacy journal {path} is damaged, so the steps taken since the last checkpoint are unknown. "
            "Restore it from a backup. If you delete it, those steps are left out of ε."
        )
    _, steps, stage, limit, written_in, _ = fields.groups()
    is_exact = limit is None or int(written_in, 16) == boot()
    return json.loads(body) | {"steps": int(steps if is_exact else limit)}, stage.decode()


def _checksum(fields: bytes, body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(fields + body)


@functools.cache
def boot() -> int | None:
    """A number that differs between machines, and after each restart."""
    try:
        return zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    except OSError:
        return None
