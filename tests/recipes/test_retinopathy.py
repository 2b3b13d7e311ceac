import math

import lightning as L
import pytest
import timm
import torch

from lightning_dp import DPStrategy, PrivacyBudget
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.retinopathy import FundusData, RetinopathyClassifier, load_image
from lightning_dp.recipes.retinopathy.metrics import ScreeningMetrics
from tests.recipes.folders import deepdrid_folder, eyepacs_folder, kaggle_folder

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


@pytest.fixture
def downloads(monkeypatch):
    """Stands in for the model hub, and lists what was asked of it."""
    asked, create_model = [], timm.create_model

    def create_offline(name, pretrained, **kwargs):
        if pretrained:
            asked.append(name)
        return create_model(name, pretrained=False, **kwargs)

    monkeypatch.setattr(timm, "create_model", create_offline)
    return asked


def fit(model, folder):
    trainer = L.Trainer(
        max_epochs=1,
        accelerator="cpu",
        strategy=DPStrategy(),
        callbacks=[PrivacyBudget(epsilon=3.0)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule=FundusData(str(folder)))
    return trainer


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_a_checkpoint_classifies_raw_images_without_a_download(tmp_path, downloads, backbone):
    model = RetinopathyClassifier(backbone, image_size=32)
    trainer = fit(model, deepdrid_folder(tmp_path))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = RetinopathyClassifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True).eval()

    data = trainer.datamodule
    images = torch.stack(
        [load_image(photograph.image, loaded.image_size) for photograph in data.photographs["training"]]
    )
    features, _ = data.datasets["training"].dataset.tensors
    torch.testing.assert_close(loaded(images), model.eval()(features), atol=1e-4, rtol=1e-3)
    assert downloads == [backbone]


@pytest.mark.parametrize("finetune", [False, True])
def test_the_backbone_learns_only_when_fine_tuned_and_its_statistics_never_do(tmp_path, downloads, finetune):
    model = RetinopathyClassifier("test_resnet", finetune=finetune, image_size=32)
    before = {name: value.clone() for name, value in model.backbone.state_dict().items()}
    fit(model, kaggle_folder(tmp_path, 20))
    changed = {name for name, value in model.backbone.state_dict().items() if not torch.equal(value, before[name])}
    assert bool(changed) == finetune
    assert not changed & dict(model.backbone.named_buffers()).keys()


def test_the_centre_is_noised_and_charged_to_the_budget(tmp_path):
    model = RetinopathyClassifier("small_cnn", image_size=32)
    trainer = fit(model, kaggle_folder(tmp_path))
    assert not torch.allclose(model.centre, trainer.datamodule.unit_features.mean(dim=0), atol=1e-3)
    assert trainer.strategy.report().private_means == 1
    assert trainer.strategy.report().epsilon <= 3


def test_with_no_share_for_the_centre_only_the_steps_are_released(tmp_path):
    model = RetinopathyClassifier("small_cnn", image_size=32, centre_budget_share=0)
    assert fit(model, kaggle_folder(tmp_path)).strategy.report().private_means == 0
    assert not model.centre.any()


@pytest.mark.parametrize(("finetune", "sample_rate"), [(False, 1), (True, 0.25)])
def test_only_a_frozen_backbone_trains_on_everyone_at_once(tmp_path, downloads, finetune, sample_rate):
    trainer = fit(RetinopathyClassifier("test_resnet", finetune, image_size=32), kaggle_folder(tmp_path, 20))
    assert trainer.strategy.report().sample_rate == pytest.approx(sample_rate, abs=0.07)


def test_a_backbone_that_cannot_be_fetched_is_named(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", unreachable)
    with pytest.raises(RecipeError, match=r"`model\.backbone` 'vit_small_patch14_dinov2.*no route"):
        RetinopathyClassifier()


def test_a_patient_counts_once_in_the_centre_and_in_the_report(tmp_path):
    trainer = fit(RetinopathyClassifier("small_cnn", image_size=32), eyepacs_folder(tmp_path))
    patients = {photograph.patient for photograph in trainer.datamodule.photographs["training"]}
    report = trainer.strategy.report()
    assert (report.unit, report.units) == ("patient", len(patients))
    assert len(trainer.datamodule.unit_features) == len(patients)


def test_grades_have_probabilities_even_if_noise_swaps_the_biases(tmp_path):
    model = RetinopathyClassifier("small_cnn", image_size=32)
    model.biases.data = torch.tensor([1.0, -3.0, 2.0, -1.0])
    table = model.predict_file(kaggle_folder(tmp_path, 2))
    assert (table.filter(like="probability_grade") > 0).all(axis=None)
    assert table["grade"].tolist() == [2, 2]


def figures(scores, grades):
    metrics = ScreeningMetrics(specificity=0.75)
    metrics.update(torch.tensor(scores)[:, None] - torch.tensor([0.5, 1.5, 2.5, 3.5]), torch.tensor(grades))
    return {name.removeprefix("test_"): float(value) for name, value in metrics.finish("test").items()}


def test_the_figures_match_a_calculation_by_hand():
    found = figures(scores=[0.0, 0.1, 1.0, 3.0, 0.9, 1.1, 2.9, 4.0], grades=[0, 0, 1, 1, 2, 2, 3, 4])
    assert found["sensitivity"] == 0.5
    assert found["sensitivity_at_specificity"] == 0.75  # a threshold just above 1.0 passes one healthy eye of four
    assert found["quadratic_kappa"] == pytest.approx(1 - (6 / 8) / (37 / 8 + 35 / 8 - 2 * (13 / 8) ** 2))


def test_figures_on_one_class_are_undefined_rather_than_zero():
    found = figures(scores=[0.0, 2.0], grades=[0, 0])
    assert math.isnan(found["auroc"])
    assert math.isnan(found["sensitivity_at_specificity"])
    assert found["accuracy"] == 0.5
