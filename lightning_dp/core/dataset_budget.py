"""Charges a run to its dataset's ledger. The first process keeps the file, and every process hears a refusal."""

import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_dp.accounting import reservations
from lightning_dp.accounting.dataset_ledger import DatasetLedger
from lightning_dp.accounting.journal import Journal
from lightning_dp.core import recovery
from lightning_dp.core.processes import Processes
from lightning_dp.core.record import RunRecord
from lightning_dp.errors import PrivacyError


def cancel_reservation(record: RunRecord) -> None:
    if record.dataset_ledger and record.reservation:
        reservations.cancel(Path(record.dataset_ledger), record.reservation)
        record.reservation = None


class DatasetBudget:
    """Does nothing for a run that has no such ledger. A resume keeps the one it had, even if that is left out."""

    def __init__(self, record: RunRecord, path: Path | None, processes: Processes, description: str) -> None:
        self._record, self._processes, self._description = record, processes, description
        self._is_charged, self._is_resumable = False, True
        if path is not None:
            record.dataset_ledger = str(path)

    def continue_failed_start(self) -> None:
        """Take the id of a start whose means this run counts. Its entry then rises, and they are not paid for twice."""
        record, run = self._record, self._record.ledger

        def take_id(file: DatasetLedger) -> None:
            living = {terms["key"] for terms in reservations.of_others(file.path, record.reservation)}
            starts = recovery.adopted_starts(run, map(Path, record.journal_folders)).values()
            run.run_id = next((run_id for run_id in starts if run_id not in living), run.run_id)

        if not run.steps and not record.means:  # or it has an entry of its own
            self._on_file(take_id)

    def reserve(self, epsilon: float, delta: float) -> None:
        """Until training is charged, or the fit ends."""
        record, run = self._record, self._record.ledger

        def reserve(file: DatasetLedger) -> None:
            if record.reservation is None:
                record.reservation = uuid.uuid4().hex
                weakref.finalize(record, reservations.cancel, file.path, record.reservation)
            file.reserve(record.reservation, epsilon, delta, run.run_id, run.steps, run.unit)

        self._on_file(reserve)

    def charge_once(self, next_steps: int = 1) -> None:
        """All that the run has booked or planned. Call it just before a release, so that a refused run is free."""
        if self._is_charged:
            return
        run = self._record.ledger

        def charge(file: DatasetLedger) -> None:
            place = self._description
            place += f", with caveats: {', '.join(sorted(run.caveats))}" if run.caveats else ""
            terms: dict[str, Any] = {"key": run.run_id, "progress": run.steps, "next_steps": next_steps}
            terms["reservation"] = self._record.reservation
            file.charge(run.planned_epsilon(), run.delta, kind="training", description=place, unit=run.unit, **terms)

        self._on_file(charge)
        self._is_charged = True
        if next_steps:
            cancel_reservation(self._record)

    def before_step(self, journal: Journal) -> None:
        """Once a step has followed a point to resume from, a second resume from there is a fork.

        The journal counts the step first. If it were behind after a kill, the only copy would look like a fork.
        """
        if self._is_resumable and self._record.dataset_ledger:
            with journal.counting_next_step():
                self.charge_once()
                self._note(self._record.ledger.steps + 1)
            self._is_resumable = False

    def note_resumable(self) -> None:
        """At a checkpoint, and at the end of a fit."""
        self._note(self._record.ledger.steps)
        self._is_resumable = True

    def _note(self, steps: int) -> None:
        """No other process is waited for, since this also follows a crash."""
        if self._is_charged and self._record.dataset_ledger and self._processes.global_rank == 0:
            DatasetLedger(self._record.dataset_ledger).note_progress(self._record.ledger.run_id, steps)

    def _on_file(self, action: Callable[[DatasetLedger], None]) -> None:
        if self._record.dataset_ledger is None:
            return
        refusal = None
        if self._processes.global_rank == 0:
            try:
                action(DatasetLedger(self._record.dataset_ledger))
            except PrivacyError as error:
                refusal = str(error)
            except OSError as error:
                refusal = (
                    f"The ledger {self._record.dataset_ledger} cannot be written ({error.strerror}), and nothing is "
                    "released before it is written down. Make room in its folder, and allow writing there."
                )
        if refusal := self._processes.broadcast(refusal):
            raise PrivacyError(refusal)
