"""Through `Trainer.fit`, models pass the start-up checks and get the gradient that the engine's tests show."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import fix_model
from tests.engine.test_fallbacks import CASES
from tests.engine.test_layers import LAYERS, wavy_loss
from tests.engine.test_stock_models import MODELS
from tests.helpers import FALLS_BACK, Task, assert_exact, quiet_trainer, table


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_is_exact_and_stays_on_the_fast_path(name):
    layer, inputs = LAYERS[name]
    assert_exact(Task(layer(), wavy_loss), TensorDataset(inputs()))


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        ("EfficientNet", "32-true", 1e-5),
        ("GPT-2", "32-true", 1e-5),
        ("LoRA", "32-true", 1e-5),
        ("ViT", "bf16-mixed", 0.03),
    ],
)
def test_stock_models_are_exact_and_stay_on_the_fast_path(name, precision, tolerance):
    model, loss, data = MODELS[name]
    task = Task(model(), loss)
    keys = list(task.state_dict())
    assert_exact(task, data(), precision=precision, tolerance=tolerance)
    assert list(task.state_dict()) == keys


@pytest.mark.parametrize("name", CASES)
def test_exact_with_one_message_that_names_the_cause(name):
    layer, cause = CASES[name]
    with pytest.warns(match=f"{FALLS_BACK}.*{cause}") as caught:
        assert_exact(Task(layer(), lambda net, batch: net(batch[0]).sin().mean()), TensorDataset(torch.randn(8, 4)))
    assert sum(FALLS_BACK in str(warning.message) for warning in caught) == 1


class Fixed(Task):
    def __init__(self, pretrained=False):
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        if pretrained:
            net(torch.randn(32, 4))
        super().__init__(fix_model(net), lr=0.1)


@pytest.mark.parametrize("was_pretrained", [True, False])
def test_a_module_that_fixes_itself_loads_from_its_checkpoint(was_pretrained):
    task, trainer, x = Fixed(was_pretrained), quiet_trainer(), torch.randn(5, 4)
    trainer.fit(task, DataLoader(table(), batch_size=32))
    trainer.save_checkpoint("last.ckpt")
    torch.testing.assert_close(Fixed.load_from_checkpoint("last.ckpt").net(x), task.net(x))
