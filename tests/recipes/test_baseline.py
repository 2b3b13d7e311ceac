import json
from pathlib import Path

import numpy as np
import pandas as pd
from torch import as_tensor
from torchmetrics.functional.classification import binary_auroc

from tests.cli.conftest import cli  # noqa: F401


def test_the_fraud_baseline_on_a_small_table_comes_near_the_true_odds(cli):  # noqa: F811
    """Each city has a row or two, and says nothing. A baseline that learns them by heart falls short."""
    rng, trained, rows = np.random.default_rng(0), 1000, 5000
    amount = rng.normal(size=rows)
    label = (rng.random(rows) < 1 / (1 + np.exp(3 - amount))).astype(int)
    places = {name: [f"{name}{number}" for number in rng.integers(0, 500, rows)] for name in ("city", "shop")}
    split = np.where(np.arange(rows) < trained, "train", "test")
    pd.DataFrame({"amount": amount, **places, "label": label, "split": split}).to_csv("small.csv", index=False)

    data = ("--data.path", "small.csv", "--data.unit", "row")
    assert cli("run", "fraud", *data, "--no-privacy", "--out", "out").status == 0
    best = float(binary_auroc(as_tensor(amount[trained:]), as_tensor(label[trained:])))
    assert json.loads(Path("out/result.json").read_text())["test_auroc"] > best - 0.02
