"""The files that are written while training runs."""

import csv
from typing import Any, cast

import lightning as L
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.logger import rank_zero_experiment

from lightning_dp.cli.folder import RunFolder
from lightning_dp.files import replacing


class SaveConfig(L.Callback):
    """Waits for the first step, so that a refused run leaves its folder as it found it."""

    def __init__(self, folder: RunFolder, text: str) -> None:
        self.folder = folder
        self.text = text
        self.saved = False

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._save_once(trainer)

    def on_fit_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._save_once(trainer)

    def _save_once(self, trainer: L.Trainer) -> None:
        if self.saved or not trainer.is_global_zero:
            return
        with replacing(self.folder.config) as partial:
            partial.write_text(self.text, encoding="utf-8")
        self.folder.result.unlink(missing_ok=True)  # on a resume, it would now understate ε
        self.saved = True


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
    def _check_log_dir_exists(self) -> None:
        """Lightning deletes an earlier log here. Adopt its columns instead."""
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])
