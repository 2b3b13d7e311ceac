"""Nothing from training data is written into the model. `fix_model` is the remedy for BatchNorm."""

import contextlib
import copy
import pickle

import pytest
import timm
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy, PerSampleGradients, PrivacyError, fix_model
from tests.engine.test_layers import Wired
from tests.helpers import FALLS_BACK, Gradients, Task, assert_exact, clipped_sum, mlp, quiet_trainer, table


def with_norm(layer):
    return nn.Sequential(nn.Linear(4, 8), nn.Unflatten(1, (4, 2)), layer, nn.Flatten(), nn.Linear(8, 3))


def assert_refused_untouched(net, cause, data=None, mode="auto"):
    before, trainer = copy.deepcopy(net.state_dict()), quiet_trainer(callbacks=[PerSampleGradients(mode)])
    with pytest.raises(PrivacyError, match=cause):
        trainer.fit(Task(net, lr=0.1), DataLoader(data or table(), batch_size=8))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert trainer.strategy.report().steps == 0


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.BatchNorm1d(4, affine=False),
        lambda: nn.BatchNorm1d(4).requires_grad_(False),
        lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
        lambda: nn.SyncBatchNorm(4),
    ],
)
def test_batch_statistics_are_refused_by_name(layer, mode):
    assert_refused_untouched(with_norm(layer()), r"`net\.2` is BatchNorm.*fix_model", mode=mode)


def test_batch_norm_on_images_is_refused_without_buffers_too():
    net = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten(), nn.Linear(48, 3))
    with pytest.raises(PrivacyError, match=r"`net\.0` is BatchNorm"):
        clipped_sum(Task(net), TensorDataset(torch.randn(8, 3, 4, 4), torch.randint(3, (8,))), 1.0)


def test_running_instance_statistics_are_refused_until_fixed():
    net = with_norm(nn.InstanceNorm1d(4, track_running_stats=True))
    assert_refused_untouched(net, "InstanceNorm.*fix_model")
    assert_exact(Task(fix_model(net)), table(8))


def test_batch_norm_in_eval_mode_runs():
    assert_exact(Task(with_norm(nn.BatchNorm1d(4).eval())), table(8))


WRITES = {
    "in place": lambda m, x: m.seen.add_(x.mean(0)),
    "through data": lambda m, x: m.seen.data.copy_(x[0]),
    "by assignment": lambda m, x: setattr(m, "seen", 0.9 * m.seen + x.mean(0)),
    "by assignment to data": lambda m, x: setattr(m.seen, "data", x[0]),
    "through a Python number": lambda m, x: m.seen.fill_(float(x.max())),
    "through item": lambda m, x: m.seen.fill_(x.max().item()),
    "under a condition": lambda m, x: m.seen.add_(1) if x.sum() != 0 else None,
    "into a weight, past torch": lambda m, x: m.a.bias.detach().numpy().fill(float(x.sum())),
    "into a weight": lambda m, x: m.a.bias.data.copy_(x[0, :3]),
    "into a frozen weight": lambda m, x: m.frozen.data.add_(float(x.max())),
}


@pytest.mark.parametrize("mode", ["auto", "one_by_one"])
@pytest.mark.parametrize("name", WRITES)
def test_writing_data_into_the_model_is_refused(name, mode):
    frozen = nn.Parameter(torch.zeros(4), requires_grad=False)
    net = Wired(lambda m, x: (WRITES[name](m, x), m.a(x))[1], a=nn.Linear(4, 3), frozen=frozen)
    net.register_buffer("seen", torch.zeros(4))
    assert_refused_untouched(net, r"writes to `net\.(seen|a\.bias|frozen)`", mode=mode)


def writing_on_real_batches(name):
    net = Wired(lambda m, x: (len(x) > 1 and WRITES[name](m, x), m.a(x))[1], a=nn.Linear(4, 3))
    net.register_buffer("seen", torch.zeros(4))
    return net


@pytest.mark.parametrize("name", ["in place", "by assignment", "into a weight"])
@pytest.mark.parametrize("raw_metrics", [False, True])
def test_a_write_that_only_real_batches_make_never_stays_in_the_model(name, raw_metrics):
    net = writing_on_real_batches(name)
    before = copy.deepcopy(net.state_dict())
    trainer = quiet_trainer(DPStrategy(noise_multiplier=1.0, log_raw_metrics=raw_metrics))
    with contextlib.suppress(PrivacyError):
        trainer.fit(Task(net), DataLoader(table(), batch_size=16))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert not raw_metrics or trainer.strategy.report().steps == 0


def test_an_embedding_that_renormalises_touched_rows_is_refused():
    data = TensorDataset(torch.randint(5, (16,)), torch.randint(3, (16,)))
    assert_refused_untouched(nn.Embedding(5, 3, max_norm=0.1), "max_norm", data)


def test_a_buffer_that_evolves_without_data_advances_once_a_step():
    net = Wired(lambda m, x: (m.calls.add_(1), m.a(x))[1], a=nn.Linear(4, 3))
    net.register_buffer("calls", torch.zeros(()))
    trainer = quiet_trainer(DPStrategy(noise_multiplier=1.0, max_physical_batch_size=5), max_steps=3)
    trainer.fit(Task(net), DataLoader(table(32), batch_size=32))
    assert net.calls == 3


def test_spectral_norm_runs():
    net, trainer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), quiet_trainer()
    with pytest.warns(match=FALLS_BACK):
        trainer.fit(Task(net, lr=0.1), DataLoader(table(), batch_size=32))
    assert trainer.strategy.report().steps == 2


def test_frozen_statistics_survive_train_copying_and_pickling():
    original = with_norm(nn.BatchNorm1d(4))
    original(torch.randn(32, 4))
    net = pickle.loads(pickle.dumps(fix_model(copy.deepcopy(original)))).train()
    x = torch.randn(5, 4)
    torch.testing.assert_close(net(x), original.eval()(x))
    quiet_trainer().fit(Task(net.train(), lr=0.1), DataLoader(table(), batch_size=8))
    assert list(net.state_dict()) == list(original.state_dict())
    assert torch.equal(net[2].running_mean, original[2].running_mean)
    assert not torch.equal(net[2].weight, original[2].weight)


def test_group_norm_keeps_the_activation_that_timm_folds_into_batch_norm():
    net = fix_model(nn.Sequential(timm.layers.BatchNormAct2d(8)), "group_norm")
    x = torch.randn(2, 8, 3, 3)
    torch.testing.assert_close(net(x), nn.functional.group_norm(x, 2).relu())


def test_layers_may_be_unfrozen_during_a_run():
    class Unfreezing(Task):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    seen = Gradients()
    quiet_trainer(callbacks=[seen], max_epochs=2).fit(Unfreezing(mlp()), DataLoader(table(), batch_size=64))
    assert [len(step) for step in seen.steps] == [27, 67]


def test_a_million_row_table_is_never_written_out_for_each_example_and_every_row_gets_noise():
    net = nn.Sequential(nn.Embedding(1_000_000, 4), nn.Linear(4, 3))  # 65 GB, if it were
    data = TensorDataset(torch.randint(1000, (4096,)), torch.randint(3, (4096,)))
    quiet_trainer().fit(Task(net), DataLoader(data, batch_size=4096))
    assert net[0].weight.grad.abs().amax(1).min() > 0


def test_a_lazy_layer_is_refused_with_its_remedy():
    with pytest.raises(PrivacyError, match="lazy layer"):
        quiet_trainer().fit(Task(nn.LazyLinear(3)), DataLoader(table(), batch_size=8))


def test_timing_an_ordinary_batch_leaves_no_statistics_behind():
    def loss(net, batch):
        if trainer.global_step == 0:  # So the start-up checks see none of what follows.
            return net(batch[0]).sum()
        if len(batch[0]) > 1:  # This kernel writes to its buffers unannounced.
            torch.native_batch_norm(batch[0], None, None, net.mean, net.variance, True, 0.1, 1e-5)
        return net(batch[0]).sum() * torch.unique(batch[0] > 9).numel()

    net, trainer = nn.Linear(4, 1), quiet_trainer()
    net.register_buffer("mean", torch.zeros(4))
    net.register_buffer("variance", torch.ones(4))
    with pytest.warns(UserWarning, match="this step took"):
        trainer.fit(Task(net, loss), DataLoader(table(), 16))
    assert not net.mean.any()
