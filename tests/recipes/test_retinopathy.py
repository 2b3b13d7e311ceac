import lightning as L
import pytest
import timm
import torch

from lightning_dp import DPStrategy, PrivacyBudget
from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.retinopathy import FundusData, RetinopathyClassifier, load_image
from lightning_dp.recipes.retinopathy.metrics import ScreeningMetrics
from tests.recipes.folders import deepdrid_folder, kaggle_folder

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
        [load_image(photograph.path, loaded.image_size) for photograph in data.photographs["training"]]
    )
    torch.testing.assert_close(loaded(images), model.classify(data.training_features), atol=1e-4, rtol=1e-3)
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
    assert not torch.allclose(model.centre, trainer.datamodule.training_features.mean(dim=0), atol=1e-3)
    assert trainer.strategy.report().private_means == 1
    assert trainer.strategy.report().epsilon <= 3


def test_a_backbone_that_cannot_be_fetched_is_named(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", unreachable)
    with pytest.raises(RecipeError, match=r"`model\.backbone` 'vit_small_patch14_dinov2.*no route"):
        RetinopathyClassifier()


def test_auroc_on_one_class_is_undefined_rather_than_zero():
    metrics = ScreeningMetrics()
    metrics.update(torch.tensor([-1.0, 0.5]), torch.zeros(2))
    figures = metrics.finish("test")
    assert torch.as_tensor(figures["test_auroc"]).isnan()
    assert figures["test_accuracy"] == 0.5
