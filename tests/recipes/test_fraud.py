import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dp import DPStrategy, PrivacyBudget
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.fraud import FraudDetector, PaymentData
from lightning_dp.recipes.fraud.metrics import RankingMetrics
from lightning_dp.recipes.fraud.scaling import ROUNDS
from lightning_dp.recipes.fraud.synthetic import synthetic_payments
from tests.cli.conftest import cli  # noqa: F401

MARKER_NUMBER = 918273645


@pytest.fixture
def payments():
    table = synthetic_payments(2000)
    return pd.DataFrame({table.names[key]: column.to_pandas() for key, column in table.columns.items()})


def trainer_for(epochs, private=True):
    privacy = {"strategy": DPStrategy(max_grad_norm=2, unsafe_seed=0), "callbacks": [PrivacyBudget(epsilon=3.0)]}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(max_epochs=epochs, accelerator="cpu", **quiet, **(privacy if private else {}))


@pytest.mark.parametrize("private", [True, False])
def test_it_learns_and_its_checkpoint_alone_scores_new_rows(payments, tmp_path, private):
    payments.to_csv("payments.csv", index=False)
    trainer, model, data = trainer_for(5, private), FraudDetector(), PaymentData("payments.csv")
    trainer.fit(model, datamodule=data)
    assert trainer.test(model, datamodule=data, verbose=False)[0]["test_auroc"] > 0.85
    if private:
        report = trainer.strategy.report()
        assert (report.unit, report.private_means) == ("customer", ROUNDS)
        assert report.epsilon <= 3

    trainer.save_checkpoint("model.ckpt")
    loaded = FraudDetector.load_from_checkpoint("model.ckpt", weights_only=True)
    new = payments.drop(columns=["is_fraud", "customer_id"]).iloc[:20, ::-1]
    new.loc[0, "merchant"] = "never seen"
    new.to_parquet("new.parquet")
    scores = loaded.predict_file(tmp_path / "new.parquet").probability
    assert scores.between(0, 1).all()
    np.testing.assert_allclose(scores[1:], model.predict_file(tmp_path / "payments.csv").probability[1:20], rtol=1e-4)

    new.drop(columns="amount").to_parquet("new.parquet")
    with pytest.raises(RecipeError, match=r"lacks columns .*: amount"):
        loaded.predict_file(tmp_path / "new.parquet")


def test_a_run_resumes_and_writes_nothing_from_any_row(cli, payments, tmp_path):  # noqa: F811
    payments = payments.astype({"customer_id": str}).assign(reference=[f"ZQXZQXREF{row}" for row in payments.index])
    payments.loc[:30, "customer_id"] = [f"ZQXZQXCUSTOMER{row}" for row in range(31)]
    payments.loc[:30, ["merchant", "amount"]] = "ZQXZQXSHOP", MARKER_NUMBER
    payments.to_csv("payments.csv", index=False)
    run = ["run", "fraud", "--data.path", "payments.csv", "--out", "run", "--trainer.accelerator", "cpu"]

    first = cli(*run, "--trainer.max_epochs", 1)
    before = torch.load("run/last.ckpt")
    second = cli(*run, "--trainer.max_epochs", 2, "--epsilon", 6, "--ckpt_path", "run/last.ckpt")
    after = torch.load("run/last.ckpt")
    assert (first.status, second.status) == (0, 0)
    assert after["global_step"] > before["global_step"]
    assert after["state_dict"]["_extra_state"] == before["state_dict"]["_extra_state"]

    written = b"".join(file.read_bytes() for file in (tmp_path / "run").iterdir() if file.is_file()).decode("latin-1")
    for text in (written, repr(after), first.out, first.err):
        assert "zqxzqx" not in text.lower()
        assert str(MARKER_NUMBER) not in text


def test_the_figures_are_undefined_on_one_class_and_keep_large_logits_apart():
    metrics = RankingMetrics()
    metrics.update(torch.tensor([-1.0, 0.5]), torch.zeros(2))
    assert np.isnan(list(metrics.finish("test").values())).all()
    metrics.update(torch.tensor([20.0, 25.0]), torch.tensor([0.0, 1.0]))
    assert metrics.finish("test") == {"test_auroc": 1, "test_average_precision": 1}
