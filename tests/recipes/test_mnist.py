import io
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dp import DPStrategy
from lightning_dp.cli import main
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.mnist import DigitClassifier, DigitData
from lightning_dp.recipes.mnist.metrics import DigitMetrics
from lightning_dp.recipes.mnist.synthetic import synthetic_digits
from tests.helpers import quiet_trainer

DIGITS = synthetic_digits(120, seed="runs")


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    monkeypatch.setattr("lightning_dp.recipes.mnist.model.MIN_IMAGES_TO_CENTRE", 100)


def run(options, out="run"):
    assert main(f"run mnist --trainer.accelerator cpu --trainer.max_epochs 2 --out {out} {options}".split()) == 0
    return json.loads(Path(out, "result.json").read_text())


def saved_centre(out="run"):
    return torch.load(Path(out, "last.ckpt"), weights_only=True)["state_dict"]["centre"]


def prepared(count, world_size=1, **options):
    np.savez("digits.npz", x=DIGITS.images[-count:], y=DIGITS.labels[-count:])
    data = DigitData("digits.npz", **options)
    data.trainer = SimpleNamespace(lightning_module=DigitClassifier(), world_size=world_size)
    data.setup("fit")
    return data


def test_the_synthetic_default_learns_privately_and_its_checkpoint_predicts(capsys):
    result = run("--data.synthetic_size 2400")
    assert (result["synthetic"], result["private"], result["private_means"]) == (True, True, 2)
    assert 2.9 < result["epsilon"] <= 3
    assert result["test_accuracy"] > 0.6
    assert result["test_auroc"] > 0.9

    np.savez("new.npz", DIGITS.images)
    capsys.readouterr()
    assert main(["predict", "run/last.ckpt", "new.npz"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert (table["prediction"] == DIGITS.labels).mean() > 0.6


def test_the_centre_is_exact_only_without_privacy_and_a_resume_keeps_it():
    np.savez("digits.npz", x=DIGITS.images, y=DIGITS.labels)
    data = "--data.path digits.npz --data.test_fraction 0"
    exact = DigitClassifier().embed(DIGITS.images).float().mean(dim=0)
    assert not run(f"{data} --no-privacy", "open")["private"]
    torch.testing.assert_close(saved_centre("open"), exact, atol=1e-3, rtol=0)

    first, noised = run(f"{data} --noise-multiplier 2"), saved_centre()
    assert not torch.allclose(noised, exact, atol=1e-2)
    second = run(f"{data} --noise-multiplier 2 --trainer.max_epochs 3 --ckpt_path run/last.ckpt")
    assert torch.equal(saved_centre(), noised)
    assert (second["steps"], second["private_means"]) == (36, 2)
    assert second["epsilon"] > first["epsilon"]


def test_no_output_holds_a_planted_image_or_its_features(capsys):
    images = DIGITS.images.astype(np.float32)
    images[0, 10:14, 10:14] = marker = np.float32(987654.3)
    np.savez("digits.npz", x_train=images, y_train=DIGITS.labels, x_test=images[1:], y_test=DIGITS.labels[1:])
    run("--data.path digits.npz --noise-multiplier 2")

    written = b"".join(file.read_bytes() for file in Path("run").iterdir()) + "".join(capsys.readouterr()).encode()
    features = DigitClassifier().embed(images[:1])[0, 20:28]
    for trace in (b"987654.", marker.tobytes() * 2, features.numpy().tobytes(), features.float().numpy().tobytes()):
        assert trace not in written
    saved = torch.load("run/last.ckpt", weights_only=True)["state_dict"]
    assert set(saved) == {"centre", "directions", "head.weight", "head.bias"}


def test_whitening_evens_out_the_channels():
    model = DigitClassifier(whitening_budget_share=0.02)
    features = model.embed(DIGITS.images)
    model.trainer = quiet_trainer(DPStrategy(0.0))
    model.trainer.datamodule = SimpleNamespace(training_features=features)
    model.head = torch.nn.Identity()

    def share_of_the_strongest_channel_direction():
        variances = torch.linalg.svdvals(model(features).view(-1, 81, 49).mT.flatten(0, 1)).square()
        return variances[0] / variances.sum()

    model.centre.copy_(features.float().mean(dim=0))
    before = share_of_the_strongest_channel_direction()
    model.setup("fit")
    assert share_of_the_strongest_channel_direction() < before / 2


@pytest.mark.parametrize("unsafe_seed", [None, 0])
def test_neither_the_images_nor_a_global_seed_decide_which_cells_are_whitened(unsafe_seed):
    model = DigitClassifier(whitening_budget_share=0.02)
    model.trainer = quiet_trainer(DPStrategy(1.0, unsafe_seed=unsafe_seed))
    own_cell = torch.arange(49.0).repeat(2000, 81)

    def cells(offset):
        torch.manual_seed(0)
        np.random.seed(0)
        return model._channels_of_one_cell(own_cell + offset) - offset

    first = cells(0)
    assert (first == first[:, :1]).all()
    assert len(first.unique()) == 49
    assert torch.equal(first, cells(0)) == torch.equal(first, cells(1)) == (unsafe_seed is not None)


def test_a_checkpoint_whose_settings_name_no_whitening_predicts():
    run("--data.synthetic_size 200 --model.whitening_budget_share 0")
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    del checkpoint["hyper_parameters"]["whitening_budget_share"]
    assert set(checkpoint["state_dict"]) == {"centre", "head.weight", "head.bias"}
    torch.save(checkpoint, "old.ckpt")
    np.savez("new.npz", DIGITS.images[:3])
    assert main(["predict", "old.ckpt", "new.npz"]) == 0


def test_an_image_keeps_its_split_when_others_are_removed():
    fewer, more = (prepared(count, validation_fraction=0.3).datasets for count in (80, 120))
    assert set(fewer) == {"training", "validation", "test"}
    assert sum(map(len, more.values())) == 120
    for split, dataset in fewer.items():
        torch.testing.assert_close(dataset.tensors[0], more[split].tensors[0][-len(dataset) :], atol=1e-3, rtol=0)


def test_processes_share_the_default_batch():
    assert [prepared(120, world_size, test_fraction=0).batch_size for world_size in (1, 2)] == [10, 5]


@pytest.mark.parametrize(("labels", "auroc"), [([0, 2], 1.0), ([2, 2], float("nan"))])
def test_auroc_counts_only_the_classes_that_occur(labels, auroc):
    metrics = DigitMetrics(classes=3)
    metrics.update(torch.eye(3)[labels], torch.tensor(labels))
    figures = metrics.finish("test")
    assert float(figures["test_auroc"]) == pytest.approx(auroc, nan_ok=True)
    assert figures["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("build", "arguments", "name"),
    [
        (DigitData, {"download": True}, "data.path"),
        (DigitData, {"batch_size": 0}, "data.batch_size"),
        (DigitData, {"validation_fraction": 1}, "data.validation_fraction"),
        (DigitClassifier, {"classes": 1}, "model.classes"),
        (DigitClassifier, {"learning_rate": float("nan")}, "model.learning_rate"),
    ],
)
def test_a_bad_setting_is_named(build, arguments, name):
    with pytest.raises(RecipeError, match=name):
        build(**arguments)
