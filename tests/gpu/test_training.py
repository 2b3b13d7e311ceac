"""On a GPU, `Trainer.fit` matches the float64 one-example loop, with and without `compile=True`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_dp import AdaptiveClipping, DPStrategy
from tests.engine.test_layers import LAYERS, wavy_loss
from tests.engine.test_stock_models import MODELS, WITH_DROPOUT
from tests.helpers import (
    FALLS_BACK,
    Gradients,
    Task,
    assert_exact,
    classify,
    clip_and_sum,
    clipped_sum,
    example_gradients,
    mlp,
    quiet_trainer,
    relative_error,
    table,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(id(graph)), replay(graph)))
    return graphs


def fit(task, data, steps, batch_size=None, callbacks=(), precision=None, **strategy):
    seen = Gradients()
    strategy = DPStrategy(**{"noise_multiplier": 0.0, "compile": True} | strategy)
    trainer = quiet_trainer(strategy, [seen, *callbacks], max_steps=steps, accelerator="cuda", precision=precision)
    trainer.fit(task, DataLoader(data, batch_size=batch_size or len(data)))
    return torch.stack(seen.steps) * (batch_size or len(data))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_exact(name):
    layer, inputs = LAYERS[name]
    assert_exact(Task(layer(), wavy_loss), TensorDataset(inputs()), accelerator="cuda")


@pytest.mark.parametrize("name", MODELS)
def test_stock_models_are_exact_when_replayed(name, replays):
    model, loss, data = MODELS[name]
    task, data = Task(model(), loss), data()
    gradients = example_gradients(task, data)
    clip = float(gradients.norm(dim=1).median())
    for step in fit(task, data, 5, max_grad_norm=clip):
        assert relative_error(step, clip_and_sum(gradients, clip)) < 1e-5
    assert replays


def wide_net():
    convolutions = [nn.Conv2d(3, 64, 3, 2, 1), nn.GroupNorm(8, 64), nn.ReLU(True), nn.Conv2d(64, 128, 3, 2, 1)]
    tokens = [nn.Flatten(2), nn.Linear(16, 512), nn.LayerNorm(512), nn.Linear(512, 512), nn.Linear(512, 1)]
    return nn.Sequential(*convolutions, *tokens, nn.Flatten(), nn.Linear(128, 3))


def test_bf16_kernels_stay_close_and_within_the_bound():
    task, data = Task(wide_net()), TensorDataset(torch.randn(6, 3, 16, 16), torch.randint(3, (6,)))
    options = {"accelerator": "cuda", "precision": "bf16-mixed"}
    assert_exact(task, data, tolerance=0.05, **options)
    for row in range(6):
        assert clipped_sum(task, Subset(data, [row]), 0.01, **options).norm() == pytest.approx(0.01, rel=1e-4)
    data.tensors[0][0, 0, 0, 0] = torch.nan
    assert_exact(task, data, tolerance=0.05, **options)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("gap", [1e-1, 1e-2, 1e-4, 1e-6])
def test_near_equal_inputs_cannot_cancel_their_way_past_the_clip(precision, gap):
    task = Task(nn.Linear(2048, 256), lambda net, batch: (net(batch[0]) - net(batch[1])).sum())
    first = torch.randn(1, 1, 2048).expand(1, 16, -1) * 1e3
    data = TensorDataset(first, first + torch.randn(1, 1, 2048) * 1e3 * gap)
    assert clipped_sum(task, data, 1e-3, accelerator="cuda", precision=precision).norm() <= 1e-3 * (1 + 1e-4)


def test_padding_adds_exactly_nothing(replays):
    rows = 400
    task, data = Task(nn.Linear(rows, 1, bias=False), lambda net, b: net(b[0]).sum()), TensorDataset(torch.eye(rows))
    counts = fit(task, data, 300, batch_size=128, max_grad_norm=2.0)
    assert set(counts.flatten().tolist()) == {0, 1}
    assert counts.sum(1).mean() == pytest.approx(128, abs=6 * (128 * 0.68 / 300) ** 0.5)
    assert len(replays) > 250


def test_every_replay_draws_fresh_noise_of_the_right_size(replays):
    task = Task(nn.Linear(1000, 1000), lambda net, batch: net(batch[0]).sum() * 0)
    noise = fit(task, table(16, 1000), 6, noise_multiplier=1.5, max_grad_norm=2.0)
    assert replays
    assert noise.std(1).tolist() == pytest.approx([3.0] * 6, rel=0.005)
    assert (torch.corrcoef(noise) - torch.eye(6)).abs().max() < 0.006


@pytest.mark.parametrize("name", ["GPT-2", "ViT"])
def test_every_replay_draws_fresh_dropout(name, replays):
    _, loss, data = MODELS[name]
    steps = fit(Task(WITH_DROPOUT[name](0.3), loss), data(), 6)
    assert replays
    assert relative_error(steps[-1], steps[-2]) > 0.01


class Annealed(Task):
    weight = 1.0

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 1.0 + self.global_step // 6


@pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}")
@pytest.mark.parametrize(
    "factor",
    [
        lambda module, index: module.weight,
        lambda module, index: 1 + module.global_step // 6,
        lambda module, index: 1 + module.current_epoch,
        lambda module, index: 1 + index % 6,
    ],
)
def test_a_python_value_that_changes_is_never_replayed_stale(factor):
    class Scaled(Annealed):
        def training_step(self, batch, batch_idx):
            return classify(self.net, batch) * factor(self, batch_idx)

    task, data = Scaled(mlp()), table(120)
    eager, compiled = (fit(task, data, 18, 20, max_grad_norm=1e3, unsafe_seed=0, compile=c) for c in (False, True))
    assert relative_error(compiled, eager) < 1e-5


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_never_waits_for_the_device(compile):
    class Strict(Task):
        def on_train_batch_start(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx > 3 else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    task = Strict(wide_net(), lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]), lr=0.01)
    data = TensorDataset(torch.randn(400, 3, 16, 16), torch.randint(3, (400,)))
    strategy = DPStrategy(noise_multiplier=1.0, compile=compile)
    trainer = quiet_trainer(strategy, [AdaptiveClipping()], accelerator="cuda", precision="bf16-mixed")
    try:
        trainer.fit(task, DataLoader(data, batch_size=20))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.strategy.report().steps == 20
