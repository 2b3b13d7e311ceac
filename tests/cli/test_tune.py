"""`lightning-dp tune`, with the search cut short: tests/tuning has the search itself."""

import json
import random
from pathlib import Path

import pytest
import yaml

from lightning_dp import DatasetLedger, PrivacyReport
from lightning_dp.recipes.tabular import TabularModel
from lightning_dp.tuning import cosines, search, workflow
from lightning_dp.tuning.experiment import Candidate
from lightning_dp.tuning.private import workflow as private

WINNER = Candidate(0.63, 3.2, "cosine")
SMALL = ("--data.path", "payments.csv", "--trainer.max_epochs", 1, "--trainer.strategy.accountant", "rdp")
TUNE = ("tune", "fraud", *SMALL, "--epsilon", 2, "--public", "--seeds", 2, "--out", "out")


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    def run(self, start, epsilon, _):
        return search.SearchResult(WINNER, epsilon, {epsilon: self._confirm(WINNER, epsilon)})

    monkeypatch.setattr(search.SettingsSearch, "run", run)
    monkeypatch.setattr(cosines, "cosine_grid", lambda *_: None)
    monkeypatch.setattr(workflow, "write_report", lambda folder: None)


def write_payments(rows):
    draws = random.Random(0)
    lines = (f"{draws.gauss(row % 2, 1):.4f},{row % 2}" for row in range(rows))
    Path("payments.csv").write_text("\n".join(["amount,is_fraud", *lines]))


def test_the_winning_config_runs_and_other_data_is_not_mixed_in(cli, monkeypatch):
    write_payments(300)
    with monkeypatch.context() as patch:
        patch.setattr(TabularModel, "test_step", lambda *_: pytest.fail("Tuning looked at the test split."))
        outcome = cli(*TUNE)
    assert outcome.status == 0, outcome.err
    assert "The 2 private trials spent ε = " in outcome.out
    assert "val_auroc" in outcome.err
    assert not list(Path().rglob("*.ckpt"))

    assert cli("run", "out/best.yaml", "--out", "final").status == 0
    ran = yaml.safe_load(Path("final/config.yaml").read_text())
    assert ran["trainer"]["strategy"]["init_args"]["max_grad_norm"] == 0.63
    assert ran["trainer"]["callbacks"][1]["init_args"] == {"factor": 3.2, "schedule": "cosine"}
    assert ran["data"]["init_args"]["validation_fraction"] == 0
    assert 1.96 < json.loads(Path("final/result.json").read_text())["epsilon"] <= 2

    assert "Resuming after 4 runs" in cli(*TUNE).err
    write_payments(301)
    assert "differs from this one in its data" in cli(*TUNE).err


@pytest.mark.filterwarnings("ignore:.*configure_optimizers")
def test_a_config_may_name_the_optimizer(cli):
    outcome = cli(
        "tune", "mnist", "--data.synthetic_size", 100, *TUNE[4:], "--optimizer", "Adam", "--optimizer.lr", 0.1
    )
    assert outcome.status == 0, outcome.err
    assert yaml.safe_load(Path("out/best.yaml").read_text())["optimizer"]["init_args"]["lr"] == 0.1


def test_a_file_that_tuning_did_not_write_is_not_replaced(cli):
    write_payments(50)
    Path("out").mkdir()
    Path("out/best.yaml").write_text("mine")
    assert "already holds best.yaml" in cli(*TUNE).err
    assert Path("out/best.yaml").read_text() == "mine"


def test_a_recipe_that_validates_privately_is_still_scored(cli):
    synthetic = ("--data.synthetic_size", 2000, "--model.private_metrics", "validation")
    outcome = cli("tune", "fraud", *TUNE[4:], *synthetic)
    assert outcome.status == 0, outcome.err
    result = json.loads(Path("out/tune.json").read_text())
    assert None not in result["curve"][0]["values"]
    assert result["synthetic"] is True


def test_by_default_it_trains_a_model_whose_epsilon_covers_the_search(cli, monkeypatch):
    write_payments(300)
    monkeypatch.setattr(private, "TRIALS", 2)
    ledger = DatasetLedger.create("ledger", epsilon=2.0)
    command = ("tune", "fraud", *SMALL, "--epsilon", 2, "--ledger", "ledger", "--out", "out")
    outcome = cli(*command)
    assert outcome.status == 0, outcome.err
    report = PrivacyReport.from_checkpoint("out/last.ckpt")
    assert (report.tuning_trials, report.steps) == (2, 10)
    assert 1.96 < report.epsilon == ledger.spent.epsilon <= 2
    assert json.loads(Path("out/result.json").read_text())["epsilon"] == report.epsilon
    assert "finished search" in cli(*command).err


@pytest.mark.parametrize("extra", [[], ["999,5,0,training", "999,6,1,test"]])
def test_a_trained_person_with_a_test_row_does_not_change_what_is_tested(cli, monkeypatch, extra):
    rows = [f"{n},{n % 7},{n % 2},{'training' if n < 200 else 'test'}" for n in range(240)]
    Path("payments.csv").write_text("\n".join(["customer_id,amount,is_fraud,split", *rows, *extra]))
    monkeypatch.setattr(private, "TRIALS", 2)
    tested = []
    monkeypatch.setattr(TabularModel, "on_test_batch_start", lambda _, batch, *__: tested.append(len(batch[0])))
    outcome = cli("tune", "fraud", *SMALL, "--epsilon", 2, "--out", "out")
    assert outcome.status == 0, outcome.err
    result = json.loads(Path("out/result.json").read_text())
    assert sum(tested) == 40
    assert "test_auroc" in result
    assert "test_metrics_private" not in result
