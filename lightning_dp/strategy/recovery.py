"""Finds the steps that a crash left out of the checkpoints, and keeps the journal that will find the next ones."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_dp.accounting import Ledger
from lightning_dp.accounting.journal import Journal, idle_journals, journal_path, read_journal
from lightning_dp.errors import PrivacyError


def local_path(location: Any) -> Path | None:
    if isinstance(location, str | os.PathLike) and isinstance(get_filesystem(os.fspath(location)), LocalFileSystem):
        return Path(os.fspath(location).removeprefix("file://")).resolve()
    return None


def checkpoint_folders(trainer: Trainer) -> list[Path]:
    callbacks = [] if vars(trainer)["fast_dev_run"] else trainer.checkpoint_callbacks
    locations = [location for callback in callbacks if (location := getattr(callback, "dirpath", None))]
    folders = [folder for location in locations if (folder := local_path(location))]
    if locations and not folders:
        folders = list(filter(None, [local_path(trainer.default_root_dir)]))
        where = f"in {folders[0]}. Keep that folder" if folders else "nowhere. Give a local `default_root_dir`"
        rank_zero_warn(
            f"Checkpoints are remote, so the privacy journal is kept {where}, or ε omits steps lost in a crash."
        )
    return folders


def awaits_last_checkpoint(trainer: Trainer) -> bool:
    """A restart looks for last.ckpt, which is written after the others. Until then, it can only start again."""
    return any(
        getattr(callback, "save_last", None) and not getattr(callback, "last_model_path", None)
        for callback in trainer.checkpoint_callbacks
    )


def catch_up(ledger: Ledger, folders: Iterable[Path]) -> None:
    """Add what this run's journals hold beyond the ledger."""
    saved_steps = ledger.steps
    for path in (journal_path(folder, ledger) for folder in folders):
        if path.exists():
            ledger.absorb(read_journal(path).ledger)
    if lost := ledger.steps - saved_steps:
        rank_zero_info(f"{lost:,} steps were taken after this checkpoint. Their logs were released, so they count.")


def adopt_killed_start(ledger: Ledger, folders: Iterable[Path]) -> bool:
    """A run that is killed before its first checkpoint can only start again. If this is that run, go on counting."""
    assert ledger.plan is not None
    for path in (path for folder in folders for path in idle_journals(folder)):
        earlier, stage = read_journal(path)
        if stage == "fresh" and earlier.steps and earlier.plan and earlier.plan.mechanism == ledger.plan.mechanism:
            rank_zero_info(f"The same run was killed after {earlier.steps:,} steps, which count. See {path}.")
            ledger.absorb(earlier)
            return True
    return False


def warn_of_killed_runs(ledger: Ledger, folders: Iterable[Path]) -> None:
    """A restart easily misses its checkpoint: a logger's next `version_N` has no "last" one. It is then a new run."""
    assert ledger.plan is not None
    nearby = {
        other
        for folder in folders
        for other in (folder, *folder.parent.parent.glob("version_*/checkpoints"))
        if other == folder or folder.parent.name.startswith("version_")
    }
    for folder in sorted(nearby):
        with contextlib.suppress(OSError, PrivacyError):  # these are other runs' files
            for path in idle_journals(folder):
                other, stage = read_journal(path)
                if stage != "ended" and other.steps and other.plan and other.plan.mechanism == ledger.plan.mechanism:
                    rank_zero_warn(
                        f"A run with the same plan was killed after {other.steps:,} steps, which are not in this run's "
                        f"ε: the two add up. See {path}. To go on with a killed run, give `ModelCheckpoint` a fixed "
                        '`dirpath` and `save_last=True`, and `fit` `ckpt_path="last"`.'
                    )


def keep_journal_in(journal: Journal, folder: Path) -> None:
    try:
        journal.keep_in(folder)
    except OSError as error:
        rank_zero_warn(
            f"The privacy journal cannot be written in {folder} ({error.strerror}). If you resume from there again, "
            "ε will omit the steps of this fit."
        )
