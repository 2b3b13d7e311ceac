"""`lightning-dp predict`: apply a checkpoint to new inputs, and write a table."""

import contextlib
import sys
from pathlib import Path

import torch

from lightning_dp.cli.output import require_new_file, write
from lightning_dp.cli.saved_model import load_model
from lightning_dp.cli.usage_errors import UsageError
from lightning_dp.tables.spreadsheet import as_csv

SYNTHETIC = "This model was trained on synthetic data, so its predictions say nothing about real records."


def predict(checkpoint: Path, source: Path, out: Path | None, model_class: str | None) -> None:
    if not source.exists():
        raise UsageError(f"There is no file or folder {source}.")
    require_new_file("--out", out)

    with contextlib.redirect_stdout(sys.stderr), torch.no_grad():  # standard output is the table alone
        model, synthetic = load_model(checkpoint, model_class)
        if synthetic:
            print(SYNTHETIC)
        table = model.predict_file(source)
    write(as_csv(table), out)
