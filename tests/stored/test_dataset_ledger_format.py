"""A ledger from an earlier release opens whole. Never regenerate these files; add one for each new version."""

import shutil
from pathlib import Path

import pytest

from lightning_dp import DatasetLedger

SAMPLES = sorted((Path(__file__).parent / "dataset_ledger").glob("version_*.json"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.stem)
def test_a_ledger_with_a_run_and_a_report_is_read_and_continued(sample):
    ledger = DatasetLedger(shutil.copy(sample, "data.ledger"))
    run, report = ledger.entries
    assert (ledger.total, ledger.balance) == ((8, 1e-4), (4.9, 9e-5))
    assert (run.kind, run.description, run.progress) == ("training", "DigitClassifier, ε = 3", 240)

    ledger.charge(4.0, 1e-5, kind="training", description="resumed", key=run.key, progress=240)
    assert (ledger.balance, ledger.entries[1]) == ((3.9, 9e-5), report)


def test_a_ledger_from_before_units_takes_the_next_one():
    ledger = DatasetLedger(shutil.copy(SAMPLES[0], "data.ledger"))
    assert ledger.unit is None
    ledger.charge(0.1, 0, kind="summary", description="", unit="patient")
    assert [entry.unit for entry in ledger.entries] == [None, None, "patient"]
