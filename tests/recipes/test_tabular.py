import io
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dp import DPStrategy, PrivacyBudget
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.tabular import TabularData, TabularModel, standalone
from lightning_dp.recipes.tabular.labels import Target
from lightning_dp.recipes.tabular.metrics import TableMetrics
from lightning_dp.recipes.tabular.network import Network
from lightning_dp.recipes.tabular.synthetic import synthetic_payments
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
def test_it_learns_and_its_checkpoint_alone_scores_new_rows(payments, tmp_path, private, caplog):
    payments.to_csv("payments.csv", index=False)
    trainer, model, data = trainer_for(5, private), TabularModel(), TabularData("payments.csv")
    trainer.fit(model, datamodule=data)
    assert trainer.test(model, datamodule=data, verbose=False)[0]["test_auroc"] > 0.85
    if private:
        report = trainer.strategy.report()
        assert (report.unit, report.private_means) == ("customer", 3)
        assert report.epsilon <= 3

    trainer.save_checkpoint("model.ckpt")
    loaded = TabularModel.load_from_checkpoint("model.ckpt", weights_only=True)
    new = payments.drop(columns=["is_fraud", "customer_id"]).iloc[:20, ::-1]
    new.loc[0, "merchant"] = "never seen"
    new.to_parquet("new.parquet")
    scores = loaded.predict_file(tmp_path / "new.parquet").probability
    assert scores.between(0, 1).all()
    np.testing.assert_allclose(scores[1:], model.predict_file(tmp_path / "payments.csv").probability[1:20], rtol=1e-4)

    new.reindex([1, 99]).to_parquet("new.parquet")
    loaded.predict_file(tmp_path / "new.parquet")
    assert "row 2: every feature is missing" in caplog.text

    new.drop(columns="amount").to_parquet("new.parquet")
    with pytest.raises(RecipeError, match=r"lacks columns .*: amount"):
        loaded.predict_file(tmp_path / "new.parquet")


def test_a_run_resumes_and_exports_and_shows_nothing_from_any_row(cli, payments, tmp_path, caplog):  # noqa: F811
    payments = payments.astype({"customer_id": str}).assign(reference=[f"ZQXZQXREF{row}" for row in payments.index])
    payments.loc[:30, "customer_id"] = [f"ZQXZQXCUSTOMER{row}" for row in range(31)]
    payments.loc[:30, ["merchant", "amount"]] = "ZQXZQXSHOP", MARKER_NUMBER
    payments["km_from_home"] = payments.km_from_home.astype(object).where(payments.index != 40, "ZQXZQXFAR")
    payments["is_fraud"] = payments.is_fraud.map({True: "odd", False: "usual"}).where(payments.index != 41, "ZQXZQXODD")
    payments["day"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * payments.index, "h")).astype(str)
    payments.loc[30:35, "day"] = payments.day[30:36].str[:10]
    payments.to_csv("payments.csv", index=False)
    run = ["run", "tabular", "--data.path", "payments.csv", "--out", "run", "--trainer.accelerator", "cpu"]

    first = cli(*run, "--trainer.max_epochs", 1)
    before = torch.load("run/last.ckpt")
    second = cli(*run, "--trainer.max_epochs", 2, "--epsilon", 6, "--ckpt_path", "run/last.ckpt")
    after = torch.load("run/last.ckpt")
    assert (first.status, second.status) == (0, 0)
    assert after["global_step"] > before["global_step"]
    assert after["state_dict"]["_extra_state"] == before["state_dict"]["_extra_state"]

    payments[30:50].to_csv("new.csv", index=False)
    predicted, report = cli("predict", "run/last.ckpt", "new.csv"), cli("report", "run")
    exported = cli("export", "run/last.ckpt", "--out", "run/release")
    assert (predicted.status, report.status, exported.status) == (0, 0, 0)
    np.testing.assert_allclose(
        standalone.predict(pd.read_csv("new.csv"), "run/release").detach(),
        pd.read_csv(io.StringIO(predicted.out)).filter(like="probability"),
        atol=1e-6,
    )
    assert "line 42: `km_from_home` is text" in caplog.text

    written = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()).decode("latin-1")
    for text in (written, repr(after), caplog.text, repr([first, second, predicted, report, exported])):
        assert "zqxzqx" not in text.lower()
        assert str(MARKER_NUMBER) not in text


def test_the_figures_are_undefined_on_one_class_and_keep_large_logits_apart():
    metrics = TableMetrics(Target("binary"))
    metrics.update(torch.tensor([-1.0, 0.5]), torch.zeros(2))
    np.testing.assert_equal(list(metrics.finish("test").values()), [np.nan, np.nan, 0.5])
    metrics.update(torch.tensor([20.0, 25.0]), torch.tensor([0.0, 1.0]))
    assert metrics.finish("test") == {"test_auroc": 1, "test_average_precision": 1, "test_accuracy": 0.5}


@pytest.mark.parametrize(("task", "figure", "least"), [("classes", "accuracy", 0.9), ("number", "r2", 0.8)])
def test_it_learns_an_interaction_and_names_no_label_of_one_patient(task, figure, least, tmp_path):
    """No sum of what each column adds comes near these figures."""
    rng = np.random.default_rng(0)
    dose, ward = rng.normal(size=4000), rng.choice(["east", "west"], 4000)
    effect = dose * np.where(ward == "east", 1, -1)
    grades = np.array(["Worse", "Same", "Better"], object)[np.digitize(effect, [-0.5, 0.5])]
    grades[:60] = "ZQXZQX"
    label = grades if task == "classes" else 1e6 + 300 * effect
    columns = {"patient_id": np.arange(4000).clip(min=59), "dose": dose, "ward": ward, "outcome": label}
    pd.DataFrame(columns).assign(split=["train"] * 3500 + ["test"] * 500).to_csv("trial.csv", index=False)
    torch.manual_seed(0)
    trainer, model, data = trainer_for(10), TabularModel(), TabularData("trial.csv", "outcome")
    trainer.fit(model, datamodule=data)
    assert trainer.test(model, datamodule=data, verbose=False)[0][f"test_{figure}"] > least
    assert (trainer.strategy.report().unit, trainer.strategy.report().caveats) == ("patient", ("unsafe_seed",))

    trainer.save_checkpoint("model.ckpt")
    assert b"zqxzqx" not in Path("model.ckpt").read_bytes().lower()
    predicted = TabularModel.load_from_checkpoint("model.ckpt").predict_file(tmp_path / "trial.csv")[3500:]
    if task == "classes":
        assert list(predicted.filter(like="probability")) == [f"probability_{n}" for n in ("better", "same", "worse")]
        assert (predicted.prediction.str.title() == label[3500:]).mean() > least
    else:
        assert np.median(abs(predicted.prediction - label[3500:])) < 60


def test_counts_are_a_number_although_each_patient_has_many_common_ones():
    rng = np.random.default_rng(0)
    days = np.where(rng.random(12_000) < 0.7, rng.integers(1, 7, 12_000), rng.integers(7, 5000, 12_000))
    pd.DataFrame({"patient_id": np.arange(12_000) // 20, "dose": 1.5, "label": days}).to_csv("stays.csv", index=False)
    trainer_for(1).fit(model := TabularModel(), datamodule=TabularData("stays.csv"))
    assert model.target.task == "number"


def test_a_label_that_is_no_class_counts_as_a_wrong_answer():
    metrics = TableMetrics(Target("classes", ["a", "b", "c"]))
    metrics.update(torch.eye(3)[[0, 1, 2, 2]], torch.tensor([0, 1, -1, -1]))
    assert metrics.finish("test") == {"test_auroc": 1, "test_accuracy": 0.5}


def test_a_private_loss_is_logged_where_the_classes_were_not_declared(payments):
    payments.to_csv("payments.csv", index=False)
    trainer, data = trainer_for(1), TabularData("payments.csv", "amount", task="number")
    trainer.fit(TabularModel(private_metrics="training"), datamodule=data)
    assert 0 < trainer.callback_metrics["private_train_loss"] < 4


@pytest.mark.parametrize("counts_categories", [False, True])
def test_noise_on_the_padding_rows_does_not_reach_the_score(counts_categories):
    network, numbers, buckets = Network(3, 1, 0, 4, None, 0.0), torch.ones(2, 3), torch.zeros(2, 3, dtype=torch.long)
    if counts_categories:
        network.size_categories(torch.zeros_like(network.category_sizes), noise=0.0)
    before = network(numbers, buckets)
    network.categories.weight.data[0] = network.common.weight.data[0] = 5.0
    assert torch.equal(network(numbers, buckets), before)
