"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dp import DPStrategy, PrivacyBudget
from tests.helpers import Task, mlp, quiet_trainer, table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The recipes' examples need a trained run, and are tested with the recipes.
EXAMPLES = {
    f"{page.stem} {index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    if page.parent.name != "recipes"
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name):
    data = table(64)
    readers_own = {
        "model": Task(mlp()),
        "Model": L.LightningModule,
        "dataset": data,
        "train_loader": DataLoader(data, batch_size=32),
        "patient_ids": torch.arange(64) // 2,
        "trainer": quiet_trainer(DPStrategy(), [PrivacyBudget(3.0)]),
    }
    exec(EXAMPLES[name], readers_own)
    if ".fit(" in EXAMPLES[name]:
        assert 2.94 < readers_own["trainer"].strategy.report().epsilon <= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
