"""The folder that a run writes to. One run's results never replace another's."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lightning_dp.cli.errors import UsageError

DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def checkpoint(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def result(self) -> Path:
        return self.path / "result.json"


@contextlib.contextmanager
def claim_folder(out: Path | None, name: str, resume: Path | None) -> Iterator[RunFolder]:
    """Provide `out`, or a new folder. If this made it and the run wrote nothing, it is removed again."""
    made = out is None or not out.exists()
    folder = _new_folder(name) if out is None else _chosen_folder(out, resume)
    try:
        yield folder
    finally:
        if made and not any(folder.path.iterdir()):
            folder.path.rmdir()


def _new_folder(name: str) -> RunFolder:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := DEFAULT_PARENT / f"{name}-{number}").mkdir()  # atomic, so runs started together cannot collide
            break
    return RunFolder(path)


def _chosen_folder(out: Path, resume: Path | None) -> RunFolder:
    folder = RunFolder(out)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out {out} cannot be made a folder: {error.strerror}.") from error
    taken = [file.name for file in (folder.config, folder.metrics, folder.checkpoint, folder.result) if file.exists()]
    continues = resume is not None and resume.resolve() == folder.checkpoint.resolve()
    if taken and not continues:
        resuming = f", or continue that run with --ckpt_path {folder.checkpoint}" if folder.checkpoint.exists() else ""
        raise UsageError(f"--out {out} already holds {', '.join(taken)}. Choose another folder{resuming}.")
    return folder
