"""`lightning-dp predict`: apply a checkpoint to new inputs, and write a table."""

import contextlib
import re
import sys
from pathlib import Path

import pandas as pd
import torch

from lightning_dp.cli.errors import UsageError
from lightning_dp.cli.saved_model import load_model

SYNTHETIC = "This model was trained on synthetic data, so its predictions say nothing about real records."
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def predict(checkpoint: Path, source: Path, out: Path | None, model_class: str | None) -> None:
    if not source.exists():
        raise UsageError(f"There is no file or folder {source}.")
    if out is not None and out.exists():
        raise UsageError(f"--out {out} already exists. Name another file.")
    if out is not None and not out.parent.is_dir():
        raise UsageError(f"--out {out} cannot be written: there is no folder {out.parent}.")

    with contextlib.redirect_stdout(sys.stderr), torch.no_grad():  # standard output is the table alone
        model, synthetic = load_model(checkpoint, model_class)
        if synthetic:
            print(SYNTHETIC)
        table = model.predict_file(source)
    text = as_csv(table)

    if out is None:
        sys.stdout.write(text)
        return
    with out.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
    print(f"Wrote {out}", file=sys.stderr)


def as_csv(table: pd.DataFrame) -> str:
    """Ids and file names come from whoever made the input, and a spreadsheet would run one that is a formula."""
    columns = (column if pd.api.types.is_numeric_dtype(column) else column.map(_as_text) for _, column in table.items())
    safe = pd.concat(columns, axis=1).rename(columns=_as_text)
    # Only the characters of the line ending are quoted, and a bare carriage return would start a new row.
    return safe.to_csv(index=False, lineterminator="\r\n").replace("\r\n", "\n")


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and FORMULA.match(cell) and not SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
