"""After a private fit, a model behaves as a new one that is given its `state_dict`. Its own state moves as usual."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

from lightning_dp import DPStrategy, PerSampleGradients, Preconditioning, PrivacyError
from lightning_dp.engine.trees import leaves_of
from lightning_dp.guards.no_trace import snapshot
from tests.engine.test_layers import Wired
from tests.engine.test_stock_models import MODELS, llama, padded_texts
from tests.helpers import FALLS_BACK, Task, assert_exact, classify, mlp, quiet_trainer, table

pytestmark = pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}", "ignore:Training metrics")
in_both_modes = pytest.mark.parametrize("mode", ["auto", "one_by_one"])


def fit(task, data, mode="auto", collate=None, steps=2):
    trainer = quiet_trainer(DPStrategy(0.01), [PerSampleGradients(mode)], max_steps=steps)
    trainer.fit(task, DataLoader(data, len(data), collate_fn=collate))
    return task


def assert_no_harm(make, loss, data, mode="auto", collate=default_collate, use=None):
    trained, fresh = fit(Task(make(), loss, lr=1e-3), data, mode, collate).net, make()
    fresh.load_state_dict(trained.state_dict())
    batch = collate([data[0], data[1]])
    got, wanted = (leaves_of((use or loss)(net.eval(), copy.deepcopy(batch))) for net in (trained, fresh))
    assert all(type(leaf) is torch.Tensor for leaf in got)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", MODELS)
def test_stock_models(name):
    make, loss, data = MODELS[name]
    assert_no_harm(make, loss, list(data())[:2])


def detector():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    return RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors, score_thresh=1e-3)


def picture(boxes):
    corners = 12 * torch.rand(boxes, 2)
    targets = {"boxes": torch.cat([corners, corners + 14], 1), "labels": torch.randint(3, (boxes,))}
    return torch.rand(3, 32, 32), targets


def test_a_detector_keeps_its_anchors():
    assert_no_harm(
        detector,
        lambda net, batch: sum(net(*map(list, batch)).values()),
        [picture(1 + row % 3) for row in range(4)],
        collate=lambda rows: tuple(zip(*rows, strict=True)),
        use=lambda net, batch: net(list(batch[0])),
    )


def hidden_states(net, batch):
    return net(batch["input_ids"], output_hidden_states=True).hidden_states


@in_both_modes
def test_hooks_that_a_model_installs_lazily_are_installed_once(mode):
    def loss(net, batch):
        return sum(hidden_states(net, batch)).sin().mean()

    assert isinstance(llama(), transformers.PreTrainedModel)
    assert_no_harm(llama, loss, padded_texts(), mode, use=hidden_states)
    assert_exact(Task(llama(), loss), padded_texts(), mode=mode)


class LazilyQuantised(nn.Module):
    """At its first call, it turns its frozen weight into bytes in place, and keeps their scale in an attribute."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 32).view(8, 4), requires_grad=False)
        self.head, self.scale = nn.Linear(8, 3), None

    def forward(self, x):
        if self.scale is None:
            self.scale = self.weight.abs().max() / 127
            self.weight.data = (self.weight.data / self.scale).round().to(torch.int8)
        return self.head(F.linear(x, self.weight.to(x.dtype) * self.scale))


@in_both_modes
def test_a_weight_is_quantised_once_and_keeps_its_scale(mode):
    trained, fresh, x = fit(Task(LazilyQuantised(), lr=0.1), table(8), mode).net, LazilyQuantised(), torch.randn(5, 4)
    fresh(x)
    fresh.load_state_dict(trained.state_dict())
    assert trained.weight.dtype is torch.int8
    torch.testing.assert_close(trained(x), fresh(x))


@in_both_modes
@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_advances_once_a_step_also_when_the_step_looks_at_its_loss(wrap, mode):
    def checked(net, batch):
        loss = classify(net, batch)
        assert loss.isfinite()
        return loss

    net, wanted = wrap(nn.Linear(4, 3)), wrap(nn.Linear(4, 3))
    wanted.load_state_dict(net.state_dict())
    fit(Task(net, checked), table(8), mode, steps=3)
    for _ in range(3):
        wanted(torch.zeros(4))
    torch.testing.assert_close(net.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("callbacks", [list, lambda: [Preconditioning()]], ids=["plain", "preconditioned"])
@pytest.mark.parametrize(
    ("make", "row"),
    [
        (lambda: nn.Linear(12, 12), torch.ones(12)),
        (lambda: nn.Conv2d(12, 12, 1), torch.ones(12, 1, 1)),
        (lambda: nn.Embedding(12, 12, padding_idx=0), torch.ones(1, dtype=torch.long)),
    ],
    ids=["linear", "convolution", "embedding"],
)
def test_looking_at_a_layer_does_not_advance_its_computed_weight(make, row, callbacks):
    net, wanted = (nn.utils.parametrizations.spectral_norm(make()) for _ in range(2))
    net.parametrizations.weight.original.data.normal_()  # The iteration is then far from its end.
    wanted.load_state_dict(net.state_dict())
    task = Task(nn.Sequential(net, nn.Flatten(), nn.Linear(12, 3)), lambda net, batch: net(batch[0]).square().mean())
    data = TensorDataset(torch.stack([row] * 8))
    quiet_trainer(DPStrategy(0.01), callbacks(), max_steps=3).fit(task, DataLoader(data, 8))
    for _ in range(3):
        wanted(row[None])
    torch.testing.assert_close(net.state_dict(), wanted.state_dict())


@in_both_modes
def test_a_teacher_follows_its_student_once_a_step(mode):
    def distilled(net, batch):
        with torch.no_grad():
            net.teacher.weight.lerp_(net.student.weight, 0.5)
        return F.mse_loss(net.student(batch[0]), net.teacher(batch[0]))

    net = Wired(None, student=nn.Linear(4, 3), teacher=nn.Linear(4, 3).requires_grad_(False))
    wanted = net.teacher.weight.lerp(net.student.weight, 7 / 8)
    torch.testing.assert_close(fit(Task(net, distilled), table(8), mode, steps=3).net.teacher.weight, wanted)


@in_both_modes
def test_a_change_that_is_made_at_a_later_step_is_kept(mode):
    class Annealed(Task):
        temperature = 1.0

        def training_step(self, batch, batch_idx):
            if self.global_step == 2:
                self.temperature /= 2
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.25
            return classify(self.net, batch) / self.temperature

    task = fit(Annealed(mlp()), table(8), mode, steps=5)
    assert (task.temperature, task.trainer.optimizers[0].param_groups[0]["lr"]) == (0.5, 0.25)


def padded(items):
    return pad_sequence([series for series, _ in items], batch_first=True), torch.tensor([y for _, y in items])


def series(lengths):
    return [(torch.randn(length, 4), row % 3) for row, length in enumerate(lengths)]


class Positions(nn.Module):
    """`rebuilds` says, from the cache and a length, whether the cache is to be made again."""

    def __init__(self, rebuilds, source=lambda x: torch.arange(x.shape[1])):
        super().__init__()
        self.head, self.cache, self.length, self.rebuilds, self.source = nn.Linear(4, 3), None, 0, rebuilds, source

    def forward(self, x):
        if self.rebuilds(self.length, x.shape[1]):
            self.length, self.cache = x.shape[1], self.source(x).sin()[:, None].to(x)
        return self.head((x + self.cache[: x.shape[1]]).mean(1))


@in_both_modes
@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        (lambda: Positions(lambda cached, length: length > cached), [3, 9, 5, 9, 4, 6]),
        (lambda: Positions(lambda cached, length: not cached), [7] * 6),
        (lambda: Positions(lambda cached, length: length > cached, lambda x: (x[0, :, 0] * 0 + 1).cumsum(0)), [7] * 6),
    ],
    ids=["grows", "built for the first length", "computed from the batch"],
)
def test_a_cache_serves_real_examples_afterwards(make, lengths, mode):
    assert_no_harm(make, classify, series(lengths), mode, padded)


@in_both_modes
def test_state_that_is_carried_is_refused_however_little_it_moves_the_loss(mode):
    def loss(net, batch):
        outputs, state = net.rnn(batch[0], net.state)
        net.state = state.detach()
        return F.cross_entropy(net.head(outputs).mT * 1e-3, batch[1])

    net = Wired(None, rnn=nn.GRU(4, 8, batch_first=True), head=nn.Linear(8, 50))
    net.state = None
    with pytest.raises(PrivacyError, match="uses it on the next"):
        fit(Task(net, loss), TensorDataset(torch.randn(8, 10, 4), torch.randint(50, (8, 10))), mode)


class ByName(Task):
    def __init__(self):
        super().__init__(mlp())
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = classify(self.net, (batch[0], torch.tensor([["cat", "dog"].index(name) for name in batch[1]])))
        self.losses.append(loss.detach())
        return loss


def test_a_step_that_runs_on_no_made_up_input_asks_for_one():
    rows = [(torch.randn(4), name) for name in ["cat", "dog"] * 4]
    with pytest.raises(PrivacyError, match=r"collects values in `losses`.*example_batch"):
        fit(ByName(), rows)
    task = ByName()
    task.example_batch = [torch.zeros(1, 4), ("cat",)]
    assert [bool(loss.isnan()) for loss in fit(task, rows).losses] == [True, True]


def test_a_made_up_length_is_that_of_its_made_up_sequence():
    class ByLength(Task):
        def training_step(self, batch, batch_idx):
            steps, length = batch
            assert steps.shape[1] == length > 2
            self.widths.append(steps.shape[1])
            return self.net(steps).square().mean()

    task = ByLength(mlp())
    task.widths = []
    assert fit(task, [(torch.randn(7, 4), 7) for _ in range(8)]).widths == [4, 4]


def test_a_count_that_no_made_up_input_adds_to_is_still_withheld():
    class Counting(Task):
        correct = 0

        def training_step(self, batch, batch_idx):
            self.correct = self.correct + int((self.net(batch[0]).argmax(1) == batch[1] + 3).sum())
            return classify(self.net, batch)

        def on_train_epoch_end(self):
            self.log("correct", self.correct / 8)

    assert "correct" not in fit(Counting(mlp()), table(8)).trainer.callback_metrics


def test_what_the_step_never_reads_is_never_looked_into(monkeypatch):
    class Holding(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.rows, self.array = [[row] for row in range(50_000)], np.zeros(1 << 22)

        def train_dataloader(self):
            return DataLoader(table(8), 8)

    sizes, close = [], snapshot._Region.close
    monkeypatch.setattr(snapshot._Region, "close", lambda region: (sizes.append(len(region.objects)), close(region)))
    task, data = Task(mlp()), Holding()
    task.vocabulary = vocabulary = {str(word): [word] for word in range(50_000)}
    quiet_trainer(max_steps=3).fit(task, datamodule=data)
    assert max(sizes) < 1000
    assert task.vocabulary is vocabulary
    assert type(vars(data)["rows"]) is list
    assert not {"vocabulary", "rows"} & {*vars(Task), *vars(Holding)}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_what_a_dataset_writes_to_a_small_model_is_undone_when_the_step_reads_its_batch(is_frozen):
    task = Task(mlp(), lambda net, batch: classify(net, batch) * bool(batch[0].isfinite().all()))
    bias = task.net[0].bias.requires_grad_(not is_frozen)
    before = bias.clone()

    def collate(items):
        if task.trainer.global_step:
            bias.data.add_(items[0][0].sum())
        return default_collate(items)

    fit(task, table(8), collate=collate, steps=3)
    assert torch.equal(bias, before)
