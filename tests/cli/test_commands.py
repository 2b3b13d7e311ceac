import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_list_names_each_recipe_with_a_summary(cli):
    assert re.search(r"^retinopathy +Diabetic retinopathy", cli("list").out, re.MULTILINE)


def test_copy_never_overwrites(cli):
    assert cli("copy", "retinopathy").status == 0
    assert "DPStrategy" in Path("retinopathy.yaml").read_text(encoding="utf-8")
    Path("retinopathy.yaml").write_text("edited")
    again = cli("copy", "retinopathy")
    assert again.status == 1
    assert "already exists" in again.err
    assert Path("retinopathy.yaml").read_text() == "edited"


@pytest.mark.parametrize("arguments", [["list"], ["copy", "retinopathy"], ["--help"], ["run", "--help"]])
def test_only_running_imports_torch(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_dp.cli", *arguments]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "lightning_dp.cli.commands" in imports
    assert " torch" not in imports


def test_a_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    outcome = cli("run", "retinopathy")
    assert outcome.status == 1
    assert 'pip install "lightning-dp[recipes]"' in outcome.err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("list --all", "--all"),
        ("copy retina", "retinopathy"),
        ("run retina", "retinopathy"),
        ("run absent.yaml", "absent.yaml"),
        ("run retinopathy --epsilon 0", "--epsilon"),
        ("run retinopathy --epsilon nan", "--epsilon"),
        ("run retinopathy --noise-multiplier -1", "--noise-multiplier"),
        ("run retinopathy --epsilon 3 --no-privacy", "--no-privacy"),
        ("run retinopathy --ckpt_path absent.ckpt", "absent.ckpt"),
        ("run retinopathy --data.path absent", "absent"),
        ("run retinopathy --data.path=", "data.path"),
        ("run retinopathy --data.batch_size 0", "data.batch_size"),
        ("run retinopathy --data.unit eye", "unit"),
        ("run retinopathy --model.specificity 90", "model.specificity"),
        ("run retinopathy --data.colour red", "colour"),
        ("run retinopathy --model.backbone no_such_net", "model.backbone"),
        ("run retinopathy --trainer.max_epochs many", "max_epochs"),
        ("run retinopathy --trainer.strategy.max_grad_norm -1", "max_grad_norm"),
    ],
)
def test_a_nonsense_argument_is_named_and_nothing_is_written(cli, arguments, named):
    outcome = cli(*arguments.split())
    assert outcome.status != 0
    assert named in outcome.err.partition("error: ")[2]
    assert "traceback" not in outcome.err.partition("error: ")[2].lower()
    assert not list(Path().glob("runs/*"))
