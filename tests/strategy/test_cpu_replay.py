"""On the CPU, a replayed step is the step itself, and one that cannot be replayed runs as ever."""

import copy
import functools
import gc
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import AdaptiveClipping, DPStrategy, PrivacyUnits, PrivateLoop, register_rule
from lightning_dp.engine.replay.base import Replay
from lightning_dp.guards.replay.watched import StepInputs
from tests.engine.test_layers import LAYERS, Wired, wavy_loss
from tests.engine.test_stock_models import MODELS
from tests.helpers import (
    FALLS_BACK,
    Gradients,
    Task,
    classify,
    clip_and_sum,
    example_gradients,
    mlp,
    quiet_trainer,
    relative_error,
    table,
)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The graph of each pass on data that was replayed."""
    graphs, ran = [], Replay._ran

    def noted(self, examples):
        graphs.append(graph := ran(self, examples))
        return graph

    monkeypatch.setattr(Replay, "_ran", noted)
    return graphs


def fit(task, data, steps, batch_size=None, callbacks=(), precision=None, **strategy):
    """Each step's clipped sum."""
    seen, batch_size = Gradients(), batch_size or len(data)
    strategy = DPStrategy(**{"noise_multiplier": 0.0, "compile": True, "unsafe_seed": 0} | strategy)
    quiet_trainer(strategy, [seen, *callbacks], max_steps=steps, precision=precision).fit(
        task, DataLoader(data, batch_size)
    )
    return torch.stack(seen.steps) * batch_size


def assert_same_as_uncompiled(make_task, data, steps, batch_size=None, **options):
    def run(compile):
        torch.manual_seed(0)
        random.seed(0)
        return fit(make_task(), data, steps, batch_size, compile=compile, **options)

    assert relative_error(run(compile=True), run(compile=False)) < 1e-5


def assert_exact_when_replayed(task, data, replays):
    gradients = example_gradients(task, data)
    clip = float(gradients.norm(dim=1).median())
    for step in fit(task, data, 4, max_grad_norm=clip):
        assert relative_error(step, clip_and_sum(gradients, clip)) < 1e-5
    assert replays


@pytest.mark.parametrize("name", list(LAYERS)[::3])
def test_layers_match_the_loop(name, replays):
    layer, inputs = LAYERS[name]
    assert_exact_when_replayed(Task(layer(), wavy_loss), TensorDataset(inputs()), replays)


@pytest.mark.parametrize("name", ["ViT", "GPT-2", "LSTM"])
def test_stock_models_match_the_loop(name, replays):
    model, loss, data = MODELS[name]
    assert_exact_when_replayed(Task(model(), loss), data(), replays)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_a_run_follows_the_same_course_with_new_weights_batches_and_clip_norms(precision, replays):
    options = {"callbacks": [AdaptiveClipping()], "precision": precision, "max_physical_batch_size": 24}
    assert_same_as_uncompiled(lambda: Task(mlp(), lr=0.5), table(400), 20, 40, **options)
    assert len(replays) > 30


def test_padding_adds_exactly_nothing(replays):
    task, data = Task(nn.Linear(99, 1, bias=False), lambda net, b: net(b[0]).sum()), TensorDataset(torch.eye(99))
    compiled, eager = (fit(task, data, 20, 32, max_grad_norm=2.0, compile=compile) for compile in (True, False))
    assert torch.equal(compiled, eager)
    assert set(compiled.flatten().tolist()) == {0, 1}
    assert len(replays) > 10


def test_a_non_finite_example_counts_as_zero_even_as_padding(replays):
    data = table(8)
    data.tensors[0][0, 0], data.tensors[0][1, 1] = torch.nan, torch.inf  # the first row is what padding repeats
    data.tensors[0][2] *= 1e24
    assert_exact_when_replayed(Task(mlp()), data, replays)


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_near_equal_inputs_cannot_cancel_their_way_past_the_clip(gap, replays):
    task, first = Task(nn.Linear(64, 64), lambda net, b: (net(b[0]) - net(b[1])).sum()), torch.randn(1, 64) * 1e3
    data = TensorDataset(first, first + torch.randn(1, 64) * 1e3 * gap)
    assert fit(task, data, 4, max_grad_norm=1e-4).norm(dim=1).tolist() == pytest.approx([1e-4] * 4, rel=1e-4)
    assert replays


@pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}")
def test_reduced_precision_products_do_not_loosen_the_bound():
    task = Task(nn.Linear(256, 256), lambda net, batch: net(batch[0]).sum())
    torch.set_float32_matmul_precision("medium")
    try:
        steps = fit(task, TensorDataset(torch.ones(1, 64, 256) * 1.003), 4)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert steps.norm(dim=1).tolist() == pytest.approx([1] * 4, abs=1e-4)


def test_dropout_is_fresh_for_each_example_and_replay(replays):
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(2000, 1, bias=False))
    task, data = Task(net, lambda net, batch: net(batch[0]).sum()), TensorDataset(torch.ones(4, 2000))
    kept = fit(task, data, 6, max_grad_norm=1e3) / 2
    assert len(replays) == 5
    assert kept.mean(1).tolist() == pytest.approx([2] * 6, abs=0.15)
    assert kept.var(1).tolist() == pytest.approx([1] * 6, abs=0.2)
    assert (torch.corrcoef(kept) - torch.eye(6)).abs().max() < 0.15


def test_a_recording_keeps_nothing_but_the_weights(replays):
    task = Task(mlp())
    fit(task, table(8), 3)
    weights = {parameter.data_ptr() for parameter in task.parameters()}
    kept = {value.data_ptr() for value in replays[0]._measure._constants.values() if isinstance(value, torch.Tensor)}
    assert len(kept - weights) == 1  # the clip norm


def test_data_that_a_rule_smuggles_past_the_recorder_is_never_replayed(replays):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return torch.from_dlpack(np.from_dlpack(x.detach()).copy()) * factor

    register_rule(Scale)(lambda grad, x, factor: (None, grad * x))

    def make_task():
        return Task(Wired(lambda m, x: Scale.apply(x, m.a), a=nn.Parameter(torch.ones(4))))

    with pytest.warns(match=f"{FALLS_BACK}.*own result"):
        assert_same_as_uncompiled(make_task, table(64), 8, 8)
    assert not replays


class Annealed(Task):
    def __init__(self, factor):
        super().__init__(mlp())
        self.factor = factor
        self.register_buffer("scales", torch.ones(3))

    def on_train_batch_start(self, batch, batch_idx):
        period = self.global_step // 5
        self.number, self.window = 1.0 + period, self.scales[: 1 + period]
        self.scales += 0.1

    def training_step(self, batch, batch_idx):
        return classify(self.net, batch) * self.factor(self, batch_idx)


@pytest.mark.parametrize(
    "factor",
    [
        lambda module, index: module.number,
        lambda module, index: module.scales[0],
        lambda module, index: module.window.sum(),
        lambda module, index: 1 + module.current_epoch,
    ],
)
def test_a_value_that_changes_is_never_replayed_stale(factor, replays):
    assert_same_as_uncompiled(lambda: Annealed(factor), table(40), 15, 8, max_grad_norm=1e3)
    assert len(replays) > 5


class Steady(Annealed):
    def on_train_batch_start(self, batch, batch_idx):
        self.scales += 0.1


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda module, index: index + 1, "keeps changing"),
        (lambda module, index: random.random(), "keeps changing"),
        (lambda module, index: 1 + (time.time() < 0), "the clock"),
        (lambda module, index: 1 + Path("absent").exists(), "a file"),
        (lambda module, index: float(module.scales[0]), "reads values"),
        (lambda module, index: module.scales.tolist()[0], "reads values"),
        (lambda module, index: float(np.asarray(module.scales)[0]), "reads values"),
        (lambda module, index: len(module.scales[module.scales > 1.5]), "reads values"),
        (lambda module, index: module.scales.mul_(1.1).sum(), "writes to a tensor"),
        (lambda module, index: print(end="") or 1, "keeps changing"),
        (lambda module, index: module.optimizers().param_groups[0]["lr"] + 1, "keeps changing"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_as_ever(factor, cause, replays):
    with pytest.warns(match=f"{FALLS_BACK}.*{cause}"):
        assert_same_as_uncompiled(lambda: Steady(factor), table(120), 12, 8, max_grad_norm=1e3)
    assert not replays


def test_a_step_that_branches_on_data_runs_as_ever(replays):
    with pytest.warns(match=f"{FALLS_BACK}.*reads values"):
        assert_same_as_uncompiled(
            lambda: Task(mlp(), lambda net, b: classify(net, b) if b[1].any() else None), table(16), 4
        )
    assert not replays


def test_recording_stops_if_it_keeps_being_wasted():
    with pytest.warns(match=f"{FALLS_BACK}.*keeps changing"):
        fit(Annealed(lambda module, index: module.number), table(8), 18)


@pytest.mark.parametrize(
    ("width", "steps", "compile", "is_replayed"),
    [(4, 40, None, True), (4, 10, None, False), (4, 40, False, False), (1 << 12, 21, None, False)],
)
def test_by_default_a_step_is_replayed_where_that_pays(width, steps, compile, is_replayed, replays):
    fit(Task(nn.Linear(width, 4), wavy_loss), TensorDataset(torch.randn(8, 64, width)), steps, 4, compile=compile)
    assert bool(replays) == is_replayed


def test_by_default_a_step_that_cannot_be_replayed_gets_no_warning(replays):
    fit(Steady(lambda module, index: index + 1), table(400), 40, 8, compile=None)
    assert not replays


def test_a_private_loop_is_replayed_and_follows_its_closure(replays):
    net, sign, sums = nn.Linear(1, 1, bias=False), 1.0, []
    optimizer, loader = torch.optim.SGD(net.parameters(), 0), DataLoader(TensorDataset(torch.ones(1, 1)), 1)
    loop = PrivateLoop(net, optimizer, loader, lambda batch: sign * net(batch[0]).sum(), 40, noise_multiplier=0)
    for step in loop:
        sums.append(net.weight.grad.item())
        sign = 1.0 if step < 30 else -1.0
    assert sums == [1] * 30 + [-1] * 10
    assert len(replays) == 37


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("name", ["GPT-2", "ViT", "LSTM"])
def test_units_of_any_size_are_replayed(name, limit, replays):
    model, loss, data = MODELS[name]
    rows = [copy.deepcopy(row) for row in list(data()) * 6][:24]
    people = PrivacyUnits(rows, [0] * 9 + [1, 2, 3, 4, 4, 5, 5, 5, 6, 7, 8, 8, 9, 9, 9])
    options = {"max_grad_norm": 0.1, "max_physical_batch_size": limit}
    assert_same_as_uncompiled(lambda: Task(model(), loss), people, 6, 3, **options)
    assert replays


def test_padded_examples_are_replayed(replays):
    def collate(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def sums(compile):
        torch.manual_seed(0)
        task = Task(nn.Embedding(9, 4, padding_idx=0), lambda net, ids: net(ids).sum(1).sin().sum())
        texts, seen = [torch.randint(1, 9, (length,)) for length in [*range(3, 40), 200]], Gradients()
        strategy = DPStrategy(0.0, compile=compile, unsafe_seed=0)
        quiet_trainer(strategy, [seen], max_steps=6).fit(task, DataLoader(texts, 19, collate_fn=collate))
        return torch.stack(seen.steps)

    assert relative_error(sums(compile=True), sums(compile=False)) < 1e-5
    assert len(set(map(id, replays))) >= 3


def test_a_stale_value_is_the_same_for_batches_of_every_size(monkeypatch):
    """If only some sizes kept the old sign, one record could turn all the others' gradients round."""
    monkeypatch.setattr(StepInputs, "has_changed", lambda self: False)
    task = Scaled(*HIDING_PLACES["callable"])
    with pytest.warns(match="changed unnoticed"):
        sums = fit(task, TensorDataset(torch.ones(200, 1)), 70, 8, compile=None).flatten()
    assert len(sums[:33].unique()) > 8
    assert (sums[:33] >= 0).all()
    assert (sums[33:] <= 0).all()


def test_a_record_cannot_set_off_a_new_recording(replays):
    class Counting(torch.utils.data.Dataset):
        fetched = 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.fetched += index == 7
            return torch.ones(4), 0

    task = Task(mlp())
    task.data = Counting()
    fit(task, task.data, 30, 8)
    assert task.data.fetched
    assert len(replays) >= 28
    assert len({id(graph) for graph in replays}) <= 2  # the sizes of one recording


def test_unfreezing_records_again(replays):
    class Thawing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(self.global_step >= 4)

    task, data, seen = Thawing(mlp()), table(8), Gradients()
    quiet_trainer(DPStrategy(0.0, compile=True), [seen], max_steps=8).fit(task, DataLoader(data, 8))
    assert len(replays) == 5
    assert relative_error(seen.steps[-1] * 8, clip_and_sum(example_gradients(task, data), 1.0)) < 1e-5


def test_a_label_out_of_range_raises_its_usual_error(replays):
    data = table(8)

    class Spoiling(Task):
        def on_train_batch_start(self, batch, batch_idx):
            data.tensors[1][5] = 7 if self.global_step == 3 else 0

    with pytest.raises(IndexError, match="out of bounds"):
        fit(Spoiling(mlp(), lambda net, batch: F.nll_loss(net(batch[0]), batch[1])), data, 4)
    assert all(replays[:2])


SCALE = 1.0


class Settings:
    scale = 1.0

    def __call__(self):
        return self.scale


def closed_over(scale):
    return lambda: scale


def set_global(module, scale):
    global SCALE
    SCALE = scale


SLICES = slice(0, 1), slice(1, 2)
#: How a module reads a number, and how a hook changes it.
HIDING_PLACES = {
    "callable": (lambda m: m.settings(), lambda m, scale: setattr(m.settings, "scale", scale)),
    "partial": (lambda m: m.held(), lambda m, scale: setattr(m, "held", functools.partial(float, scale))),
    "closure": (lambda m: m.held(), lambda m, scale: setattr(m, "held", closed_over(scale))),
    "set": (lambda m: max(m.held), lambda m, scale: setattr(m, "held", {scale})),
    "deep": (lambda m: m.held[0][0][0][0][0], lambda m, scale: setattr(m, "held", [[[[[scale]]]]])),
    "long list": (lambda m: m.long_list[7], lambda m, scale: m.long_list.__setitem__(7, scale)),
    "long array": (lambda m: float(m.long_array[7]), lambda m, scale: m.long_array.fill(scale)),
    "global": (lambda m: SCALE, set_global),
    "class": (lambda m: Settings.scale, lambda m, scale: setattr(Settings, "scale", scale)),
    "alias": (lambda m: m.held.weight.sum(), lambda m, scale: setattr(m, "held", m.signs[scale < 0])),
    "slice": (lambda m: (1, -1)[m.held][0], lambda m, scale: setattr(m, "held", SLICES[scale < 0])),
    "environment": (lambda m: float(os.environ["SIGN"]), lambda m, scale: os.environ.update(SIGN=str(scale))),
    "on a weight": (lambda m: m.net.weight.direction, lambda m, scale: setattr(m.net.weight, "direction", scale)),
    "optimizer": (
        lambda m: m.trainer.optimizers[0].param_groups[0]["scale"],
        lambda m, scale: m.trainer.optimizers[0].param_groups[0].update(scale=scale),
    ),
}


class Scaled(Task):
    def __init__(self, read, write):
        super().__init__(nn.Linear(1, 1, bias=False))
        self.read, self.write, self.settings = read, write, Settings()
        self.long_list, self.long_array = [0.0] * 5000, np.zeros(5000)
        self.signs = nn.ModuleList(nn.Embedding.from_pretrained(torch.full((1, 1), sign)) for sign in (1.0, -1.0))

    def on_train_batch_start(self, *_):
        self.write(self, 1.0 if self.global_step < 6 else -1.0)

    def training_step(self, batch, batch_idx):
        return self.read(self) * self.net(batch[0]).sum()


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_changed_value_is_noticed_wherever_it_is_kept(place, replays, monkeypatch):
    monkeypatch.setenv("SIGN", "1")
    sums = fit(Scaled(*HIDING_PLACES[place]), TensorDataset(torch.ones(1, 1)), 12)
    assert sums.flatten().tolist() == [1] * 6 + [-1] * 6
    assert len(set(map(id, replays))) == 2


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_of_the_modules_own_is_not_frozen(make):
    task = Scaled(lambda module: module.generator.random(), lambda *_: None)
    task.generator = make(0)
    with pytest.warns(UserWarning, match="keeps changing"):
        assert len(fit(task, TensorDataset(torch.ones(1, 1)), 14).unique()) == 14


COLLECTIONS = 0


def count_collection(*_):
    global COLLECTIONS
    COLLECTIONS += 1


def test_a_garbage_collectors_callback_is_not_taken_for_the_step(replays):
    gru = nn.GRU(4, 4, batch_first=True)
    gc.callbacks.append(count_collection)
    try:
        fit(Task(gru, lambda net, batch: net(batch[0])[0].sum()), TensorDataset(torch.ones(4, 30, 4)), 4)
    finally:
        gc.callbacks.remove(count_collection)
    assert replays


@pytest.mark.parametrize("cached", [0, 40_000])
def test_a_step_is_not_replayed_where_watching_the_model_would_cost_more(cached, replays):
    task = Task(mlp())
    task.cache = dict(enumerate(torch.zeros(cached).unbind()))
    fit(task, table(400), 200, 8, compile=None)
    assert bool(replays) is not bool(cached)
