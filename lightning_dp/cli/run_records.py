"""The files that are written while training runs."""

import csv
from pathlib import Path
from typing import Any, cast

import lightning as L
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.logger import rank_zero_experiment

from lightning_dp.cli.folder import RunFolder
from lightning_dp.files import write_text


class SaveConfig(L.Callback):
    """Writes config.yaml after the first step, so that a refused run leaves its folder as it found it."""

    def __init__(self, folder: RunFolder, text: str) -> None:
        self._folder, self._text = folder, text
        self._is_saved = False
        #: From the first step of a resumed run, these understate ε.
        self._stale = [folder.result]

    def drop_report(self) -> None:
        """Delete report.html too, unless it is about a search in the same folder."""
        if not (self._folder.path / "tune.json").exists():
            self._stale.append(self._folder.path / "report.html")

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._save_once(trainer, self._stale)

    def on_fit_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._save_once(trainer, [self._folder.result])

    def _save_once(self, trainer: L.Trainer, stale: list[Path]) -> None:
        if trainer.is_global_zero and not self._is_saved:
            write_text(self._folder.config, self._text)
            for path in stale:
                path.unlink(missing_ok=True)
            self._is_saved = True


class MetricsLog(CSVLogger):
    """Writes metrics.csv straight into the run's folder. A resumed run adds to it."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.path, name="", version="", flush_logs_every_n_steps=1)

    @property
    @rank_zero_experiment
    def experiment(self) -> ExperimentWriter:
        if self._experiment is None:
            self._experiment = _AppendingWriter(self.log_dir)
        return cast(ExperimentWriter, self._experiment)


class _AppendingWriter(ExperimentWriter):
    """Adds rows to an existing metrics.csv."""

    def _check_log_dir_exists(self) -> None:
        """Lightning deletes an earlier log here. Adopt its columns instead."""
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])
