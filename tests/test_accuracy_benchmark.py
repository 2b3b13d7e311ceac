"""The accuracy benchmark is fair: Opacus trains the recipe's own model, and the test split chooses nothing."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from benchmarks.accuracy import opacus_training
from benchmarks.accuracy.features import FeatureStore
from benchmarks.accuracy.runs import Cell, Runner
from benchmarks.accuracy.study import EPSILONS, Study
from benchmarks.accuracy.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore")


def runner_on_customers(folder, task):
    rng = np.random.default_rng(0)
    amounts = rng.normal(size=1500)
    columns = {"customer_id": rng.integers(800, size=1500), "shop": rng.choice(list("abc"), 1500), "amount": amounts}
    pd.DataFrame({**columns, "is_fraud": (amounts > 1).astype(int)}).to_csv(folder / "payments.csv", index=False)
    runner = Runner(task, folder / "payments.csv", FeatureStore(folder / "features.pt"))
    runner.config["trainer"]["max_epochs"] = 1
    return runner


def test_opacus_spends_the_whole_budget_on_the_recipes_own_gradient(tmp_path):
    run = runner_on_customers(tmp_path, TASKS["fraud"])(Cell("opacus", 3.0))
    assert 2.98 < run["epsilon"] <= 3


def test_opacus_trains_the_recommender_on_its_own_gradient(tmp_path):
    rng = np.random.default_rng(0)
    ratings = {"userId": rng.integers(300, size=1500), "movieId": rng.integers(5, size=1500)}
    table = pd.DataFrame({**ratings, "rating": rng.integers(1, 6, size=1500)}).drop_duplicates(list(ratings))
    table.to_csv(tmp_path / "ratings.csv", index=False)
    runner = Runner(TASKS["recommender"], tmp_path / "ratings.csv", FeatureStore(tmp_path / "features.pt"))
    runner.config["trainer"]["max_epochs"] = 2
    assert 2.98 < runner(Cell("opacus", 3.0))["epsilon"] <= 3


def test_a_loss_that_is_not_the_recipes_stops_the_benchmark(tmp_path):
    task = TASKS["fraud"]
    halved = replace(task, row_losses=lambda model, batch: task.row_losses(model, batch) / 2)
    with pytest.raises(SystemExit, match="not the recipe's"):
        runner_on_customers(tmp_path, halved)(Cell("opacus", 3.0, clip=100.0))


def test_opacus_pays_for_the_preprocessing():
    sigma = opacus_training._calibrate(3.0, 1e-5, paid=((2.5, 1.0, 1),), rate=0.1, steps=20)
    accountant = PLDAccountant(value_discretization_interval=1e-3).compose(GaussianDpEvent(2.5))
    accountant.compose(PoissonSampledDpEvent(0.1, GaussianDpEvent(sigma)), 20)
    assert 2.97 < accountant.get_epsilon(1e-5) <= 3


def test_settings_are_chosen_on_validation_and_no_run_is_made_twice(tmp_path):
    made = []

    def measure(cell):
        made.append(cell)
        score = cell.clip if cell.split == "validation" else -cell.clip
        return {"scores": {"accuracy": score}, "cpu_seconds": 0}

    Study(tmp_path, TASKS["mnist"], "ours").complete(measure, runs=1)
    assert [cell for cell in made if cell.split == "test"] == [Cell("ours", e, clip=2.0) for e in EPSILONS]
    made.clear()
    Study(tmp_path, TASKS["mnist"], "ours").complete(measure, runs=2)
    assert made == [Cell("ours", epsilon, clip=2.0) for epsilon in EPSILONS]
