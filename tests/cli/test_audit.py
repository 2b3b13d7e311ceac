import json
from pathlib import Path

import pytest

from lightning_dp import DatasetLedger
from lightning_dp.core import Noise

QUICK = ("audit", "fraud", "--trainer.max_epochs=2", "--trainer.strategy.init_args.unsafe_seed=0")


def test_it_adds_to_a_runs_folder_and_charges_nothing(cli):
    ledger = DatasetLedger.create("ledger.json", epsilon=5.0)
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    outcome = cli(*QUICK, "--epsilon", 4, "--json", "--out", "run", "--ledger", "ledger.json")
    assert outcome.status == 0, outcome.err
    result = json.loads(outcome.out)
    assert 1 < result["epsilon_lower_bound"] < result["epsilon"] <= 4
    assert (result["version"], result["confidence"], result["canaries"], result["passed"]) == (1, 0.95, 5000, True)
    assert json.loads(Path("run/audit.json").read_text()) == result
    assert {path.name for path in Path("run").iterdir()} == {"notes.txt", "audit.json", "report.html"}
    assert f"{result['correct']:,}" in Path("run/report.html").read_text(encoding="utf-8")
    assert ledger.entries == []


def test_an_audit_of_another_config_is_told_from_the_runs_own(cli):
    DatasetLedger.create("ledger.json", epsilon=5.0, delta=1e-4)
    # With private metrics, the model's `configure_callbacks` reads its Trainer.
    options = (*QUICK[1:], "--data.synthetic_size", 1000, "--model.private_metrics", "training")
    assert cli("run", *options, "--ledger", "ledger.json", "--out", "run").status == 0
    audit = ("audit", "run/config.yaml", "--canaries", 500, "--out", "run")
    outcome = cli(*audit)
    assert outcome.status == 0, outcome.err
    assert "other training" not in outcome.err + Path("run/report.html").read_text(encoding="utf-8")
    outcome = cli(*audit, "--trainer.strategy.max_grad_norm", 2)
    for text in (outcome.err, Path("run/report.html").read_text(encoding="utf-8")):
        assert "DPStrategy max_grad_norm is 2.0, not 1.0" in text


def test_a_refuted_claim_is_printed_and_fails_the_command(cli, monkeypatch):
    monkeypatch.setattr(Noise, "add", lambda *_: 1.0)
    outcome = cli(*QUICK, "--epsilon", 4)
    assert outcome.status == 1
    assert "AUDIT FAILED" in outcome.out
    assert list(Path().iterdir()) == []


def test_a_run_without_privacy_has_no_claim(cli):
    outcome = cli("audit", "fraud", "--trainer.max_epochs=1", "--no-privacy", "--json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["epsilon"]) == (0, None)
    assert result["epsilon_lower_bound"] > 4
    assert result["statement"].startswith("NOT PRIVATE")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--out", "file"), "--out file cannot be written to"),
        (("--out", "file/inside"), "cannot be written to"),
        (("--ckpt_path", "file"), "cannot resume"),
        (("--canaries", 3, "--out", "new"), "at least 100"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(cli, options, message):
    Path("file").touch()
    outcome = cli("audit", "fraud", *options)
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err
    assert list(Path().iterdir()) == [Path("file")]
