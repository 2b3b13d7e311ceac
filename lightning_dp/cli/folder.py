"""The folder that a run writes to. One run's results never replace another's."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from lightning_dp.cli.output import require_room
from lightning_dp.cli.usage_errors import UsageError

DEFAULT_PARENT = Path("runs")


class RunFolder:
    """The names of a run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.checkpoint = path / "last.ckpt"
        #: A private run as it was before step 1, kept until its training ends.
        self.start = path / "start.ckpt"
        self.result = path / "result.json"

    def resume_point(self, config: str, given: Path | None) -> Path | None:
        """The checkpoint that a run with this config goes on from. Refuses a folder that holds another run."""
        taken = [file.name for file in (self.config, self.metrics, self.checkpoint, self.result) if file.exists()]
        own = [file for file in (self.checkpoint, self.start) if file.exists()]
        if not taken or (given and own and given.resolve() == own[0].resolve()):
            return given
        if self._holds_unfinished(config) and not (given and own):
            return own[0] if own else given
        resuming = f", or continue that run with --ckpt_path {own[0]}" if own else ""
        raise UsageError(f"--out {self.path} already holds {', '.join(taken)}. Choose another folder{resuming}.")

    def _holds_unfinished(self, config: str) -> bool:
        if self.result.exists() or not self.config.is_file():
            return False
        # A config that fixes no seed gets a new one from every command.
        no_seed = {"seed_everything": None}
        with contextlib.suppress(yaml.YAMLError, TypeError):  # it may be any file of that name
            return yaml.safe_load(self.config.read_bytes()) | no_seed == yaml.safe_load(config) | no_seed
        return False


@contextlib.contextmanager
def claim_folder(out: Path | None, name: str) -> Iterator[RunFolder]:
    """Provide `out`, or a new folder, to this run alone. If this made it and it stays empty, it is removed again."""
    made = out is None or not out.exists()
    path = _new_folder(name) if out is None else _chosen_folder(out)
    require_room("The folder", path)  # before the lock, which is a file too
    lock = path / ".run.lock"
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise UsageError(f"Another run is writing to {path}. Wait for it, or choose another folder.") from None
    try:
        with held:
            yield RunFolder(path)
    finally:
        lock.unlink(missing_ok=True)
        if made and not any(path.iterdir()):
            path.rmdir()


def _new_folder(name: str) -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := DEFAULT_PARENT / f"{name}-{number}").mkdir()  # atomic, so runs started together cannot collide
            break
    return path


def _chosen_folder(out: Path) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out {out} cannot be made a folder: {error.strerror}.") from error
    return out
