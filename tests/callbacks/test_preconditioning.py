"""Gradients are whitened by factors that hold no record, and are then clipped and noised as ever."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_dp
from lightning_dp import DPStrategy, LayerNoise, PerSampleGradients, Preconditioning, PrivacyError, PrivacyUnits
from lightning_dp.engine.whitening import LayerWhitening
from tests.engine.test_stock_models import MODELS
from tests.helpers import (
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


def matrix(layer):
    width = len(layer.directions)
    return (layer.scale * torch.eye(width) + layer.directions @ layer.changes).double()


class Seen(Gradients):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        super().on_before_optimizer_step(trainer, module, optimizer)
        self.layers = list(trainer.strategy.fit.runner._engine.whitening)


def fit(task, data, steps=1, callbacks=(), preconditioning=None, collate=None, precision=None, **strategy):
    seen, private = Seen(), DPStrategy(**{"noise_multiplier": 0.0} | strategy)
    callbacks = [seen, preconditioning or Preconditioning(rank=4), *callbacks]
    trainer = quiet_trainer(private, callbacks, max_steps=steps, precision=precision)
    trainer.fit(task, DataLoader(data, len(data), collate_fn=collate))
    return seen


def whitened_by_hand(task, data, layers):
    """Each example's float64 gradient, with [weight, bias] multiplied by the layer's whole matrix."""
    parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
    flat = example_gradients(task, data).split([parameter.numel() for parameter in parameters], dim=1)
    parts = {parameter: part.view(-1, *parameter.shape) for parameter, part in zip(parameters, flat, strict=True)}
    for layer in layers:
        weight = parts[layer.weight].movedim(2, -1)
        columns = [weight.flatten(2), *([] if layer.bias is None else [parts[layer.bias][..., None]])]
        result = torch.cat(columns, dim=2) @ matrix(layer)
        parts[layer.weight] = result[..., : layer.columns].reshape(weight.shape).movedim(-1, 2)
        if layer.bias is not None:
            parts[layer.bias] = result[..., -1]
    return torch.cat([part.flatten(1) for part in parts.values()], dim=1)


def convolutional():
    body = (
        nn.Conv2d(2, 12, 3, padding="same"),
        nn.Tanh(),
        nn.Conv2d(12, 40, 4, 4),
        nn.Flatten(),
        nn.Linear(160, 3, False),
    )
    return Task(nn.Sequential(*body)), TensorDataset(torch.randn(8, 2, 8, 8), torch.randint(3, (8,)))


def with_a_penalty(part):
    def loss(net, batch):
        return classify(net, batch) + getattr(net[2], part).square().sum()

    return lambda: (Task(mlp(), loss), table(8))


def with_a_scaled_product():
    def loss(net, batch):
        return F.cross_entropy(F.linear(batch[0], net.weight) * 3 + net.bias, batch[1])

    return Task(nn.Linear(4, 3), loss), table(8)


def stock(name):
    model, loss, data = MODELS[name]
    return lambda: (Task(model(), loss), data())


CASES = {
    "convolutions": convolutional,
    "penalised bias": with_a_penalty("bias"),
    "penalised weight": with_a_penalty("weight"),
    "bias apart": with_a_scaled_product,
    "LoRA": stock("LoRA"),
}


@pytest.mark.parametrize("route", ["fast", "replayed", "one_by_one"])
@pytest.mark.parametrize("case", CASES)
def test_the_sum_is_that_of_whitened_and_then_clipped_gradients(case, route):
    task, data = CASES[case]()
    callbacks = [PerSampleGradients("one_by_one")] if route == "one_by_one" else []
    seen = fit(task, data, 2, callbacks, max_grad_norm=0.01, compile=route == "replayed")
    assert seen.layers
    assert all(layer.changes.any() or not layer.weight.any() for layer in seen.layers)
    assert (
        relative_error(seen.steps[1] * len(data), clip_and_sum(whitened_by_hand(task, data, seen.layers), 0.01)) < 1e-4
    )


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"max_physical_batch_size": 2}])
def test_a_person_is_whitened_once(options):
    task, data = convolutional()
    seen = fit(task, PrivacyUnits(data, [0, 0, 0, 1, 1, 2, 3, 3]), 2, max_grad_norm=100.0, **options)
    means = torch.stack([rows.mean(0) for rows in whitened_by_hand(task, data, seen.layers).split([3, 2, 1, 2])])
    assert relative_error(seen.steps[1] * 4, clip_and_sum(means, 100.0)) < 1e-4


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_one_record_moves_the_sum_by_at_most_the_clip_norm(precision):
    task, data = convolutional()
    data.tensors[0][0] *= 1e4
    whole, rest = (
        fit(task, part, precision=precision, max_grad_norm=0.1, max_physical_batch_size=4)
        for part in (data, TensorDataset(*data[1:]))
    )
    assert 0.09 < (whole.steps[0] * 8 - rest.steps[0] * 7).norm() < 0.1 * (1.001 if precision == "32-true" else 1.05)


@pytest.mark.parametrize("callbacks", [[], [LayerNoise()]])
def test_the_noise_is_white_in_the_whitened_space(callbacks):
    task = Task(nn.Linear(12, 3000), lambda net, batch: 0 * net(batch[0]).sum())
    seen = fit(task, TensorDataset(torch.randn(4, 12)), 4, callbacks, noise_multiplier=2.0, log_train_loss=False)
    rows = torch.stack(seen.steps)[:, :36_000].reshape(-1, 12) * 4 / 2.0
    assert (rows.T.cov() - torch.eye(12)).abs().max() < 0.06


def test_at_full_rank_it_is_the_damped_inverse_root():
    inputs, layer = torch.randn(500, 5) @ torch.randn(5, 5) + 1, LayerWhitening(torch.zeros(2, 5), torch.zeros(2), 6)
    layer.fit(inputs, 0.1)
    values, vectors = torch.linalg.eigh((rows := F.pad(inputs, (0, 1), value=1).double()).T @ rows)
    assert relative_error(matrix(layer), vectors * (values / values.mean() + 0.1).rsqrt() @ vectors.T) < 1e-4


def test_the_factors_show_neither_the_records_values_nor_their_shapes():
    def factors(sides):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
        data = [(torch.randn(1, side, side) * side, side % 2) for side in sides]
        return torch.cat([matrix(layer).flatten() for layer in fit(Task(net), data).layers])

    assert torch.equal(factors([9] * 6), factors([20, 21, 22, 23, 40, 41]))


def test_the_factors_do_not_show_whether_lengths_differ():
    def factors(lengths):
        torch.manual_seed(0)
        task = Task(mlp(), lambda net, batch: net(batch).sum(1).sin().sum())
        return matrix(fit(task, [torch.randn(length, 4) for length in lengths], collate=collate).layers[1])

    collate = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    assert torch.equal(factors([1] * 8), factors([1] * 6 + [3, 3]))


def test_a_public_sample_gives_the_factors_and_the_training_set_cannot_be_one():
    public, data = TensorDataset(torch.randn(300, 4) * torch.tensor([30, 1, 1, 1]), torch.zeros(300).long()), table(8)
    first = fit(Task(mlp()), data, preconditioning=Preconditioning(public)).layers[0]
    assert matrix(first).diag().argmin() == 0
    assert matrix(first).diag().max() > 5 * matrix(first).diag().min()
    fit(Task(mlp()), Subset(data, range(4)), preconditioning=Preconditioning(Subset(data, range(4, 8))))
    for part in (Subset(data, [0, 1]), TensorDataset(*data[:2])):
        with pytest.raises(PrivacyError, match="trained on"):
            fit(Task(mlp()), data, preconditioning=Preconditioning(part))


def test_a_tied_weight_is_left_alone_and_a_model_with_nothing_else_is_refused():
    net = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    net[1].weight = net[0].weight
    with pytest.raises(PrivacyError, match="or convolution to train"):
        fit(Task(net), TensorDataset(torch.arange(5), torch.arange(5)))


def test_a_resumed_run_is_whitened_from_its_first_step():
    task, data = convolutional()
    first = quiet_trainer(DPStrategy(0.0), [Preconditioning()], max_steps=3)
    first.fit(task, DataLoader(data, 8))
    first.save_checkpoint("saved.ckpt")
    seen = Seen()
    quiet_trainer(DPStrategy(0.0), [seen, Preconditioning()], max_steps=4).fit(
        task, DataLoader(data, 8), ckpt_path="saved.ckpt"
    )
    assert relative_error(seen.steps[0] * 8, clip_and_sum(whitened_by_hand(task, data, seen.layers), 1.0)) < 1e-4


def test_the_audit_stays_under_the_claimed_epsilon():
    trainer = quiet_trainer(DPStrategy(), [lightning_dp.PrivacyBudget(2.0), Preconditioning()], max_epochs=4)
    result = lightning_dp.audit(trainer, Task(mlp(), lr=0.1), DataLoader(table(512), 256))
    assert result.passed


@pytest.mark.parametrize(("callbacks", "rows", "named"), [([], 8, {"Precond"}), ([Preconditioning()], 256, {"bands="})])
def test_the_first_message_names_a_method_where_it_should_pay(callbacks, rows, named, messages):
    data = TensorDataset(torch.randn(rows, 1, 3, 3), torch.randint(3, (rows,)))
    trainer = quiet_trainer(DPStrategy(), [lightning_dp.PrivacyBudget(3.0), *callbacks])
    trainer.fit(Task(nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten())), DataLoader(data, 8))
    assert {name for name in ("Precond", "bands=") if name in messages.text} == named
