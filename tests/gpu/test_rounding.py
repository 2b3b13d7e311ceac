"""The bound holds however the device rounds its sums, and ordinary examples pay next to nothing for that."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from lightning_dp.engine import ClippedSum, forms, kernels
from lightning_dp.engine.clipping import TOLERANCE, Gradient
from lightning_dp.engine.forms import EmbeddingRows, Outer, Scaled, combine
from lightning_dp.engine.rules.convolution import Patches
from lightning_dp.engine.units import Pooling
from tests.engine.test_bound import drawn
from tests.engine.test_stock_models import MODELS
from tests.helpers import Task, assert_exact, clipped_sum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning", "error:The Triton")
CLIP = 1e-3


def truncating_product(block, bits):
    """A tensor core: it cuts `block` products and the running sum to `bits` below the largest, and truncates."""

    def cut(values, largest, bits):
        unit = np.ldexp(1.0, np.frexp(largest)[1] - bits)
        return np.trunc(values / unit) * unit

    def product(left, right):
        left, right = left.double().numpy()[:, :, None], right.mT.double().numpy()[:, None]
        total = np.zeros((len(left), left.shape[1], right.shape[2], 1))
        for start in range(0, left.shape[3], block):
            terms = np.concatenate([total, left[..., start : start + block] * right[..., start : start + block]], 3)
            total = cut(terms, np.abs(terms).max(3, keepdims=True), bits).sum(3, keepdims=True)
            total = cut(total, total, 24)
        return torch.from_numpy(total[..., 0]).float()

    return product


@pytest.fixture(params=["CPU", "accelerator", "A100", "H100", "Triton"])
def device(request, monkeypatch):
    if request.param != "CPU":
        monkeypatch.setattr(ClippedSum, "can_look", False)
        monkeypatch.setattr(forms, "_RUN", dict.fromkeys(forms._RUN, forms._RUN["other"]))
    if model := {"A100": (8, 25), "H100": (16, 26)}.get(request.param):
        monkeypatch.setattr(forms, "batched_product", truncating_product(*model))
    if request.param == "Triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the kernels are not interpreted here")
        monkeypatch.setattr(kernels, "can_run", lambda tensor: True)
        monkeypatch.setattr(kernels, "on_tensor_cores", lambda left, right: True)
    return request.param


def cancelling(small, width=2048):
    """Two halves of one example. They share one large feature, which cancels, and the rest is lost beside it."""
    inputs = torch.full((1, 8, width), small)
    inputs[:, 4:] *= -1
    inputs[..., 0] = 1
    grads = torch.ones(1, 8, 16)
    grads[:, 4:] = -1
    return grads, 1024 * inputs


def as_convolution(grads, inputs):
    grads, images = (tensor.mT.unflatten(2, (2, 4))[:, None] for tensor in (grads, inputs))
    return combine([Patches(grads, images, torch.Size([16, inputs.shape[2], 1, 1]), [1, 1], [0, 0], [1, 1], 1)])


def as_unit(grads, inputs):
    return Pooling(np.array([8]), grads.device).combine([Outer(grads.transpose(0, 1), inputs.transpose(0, 1))])


def tied_to_a_table(grads, inputs):
    rows = EmbeddingRows(
        torch.arange(16)[None], -inputs[:, 4:].sum(1, keepdim=True).expand(-1, 16, -1), (16, inputs.shape[2])
    )
    return combine([Outer(grads[:, :4], inputs[:, :4]), rows])


def beside_a_penalty(grads, inputs):
    return combine([Outer(grads[:, :1], inputs[:, :1]), Scaled(-torch.ones(1), inputs[0, 4].repeat(16, 1))])


def moved(form, shape):
    """How far one example moves the sum, over C."""
    parameter = torch.zeros(shape)
    total = ClippedSum([parameter])
    total.restart(torch.tensor([CLIP]))
    total.add_batch([Gradient.measured(parameter, form)], 1)
    return float(total.totals[parameter].double().norm()) / CLIP


@pytest.mark.parametrize("build", [Outer, as_convolution, as_unit, tied_to_a_table, beside_a_penalty])
def test_features_that_rounding_loses_cannot_pass_the_clip(build, device):
    for exponent in (15,) if device == "Triton" else (8, 12, 12.5, 13, 15):
        form = build(*cancelling(0.98 * 2**-exponent))
        ratio = moved(form, getattr(form, "weight_shape", (16, 2048)))
        assert (0.99 if device == "CPU" else 0.01) < ratio <= 1 + TOLERANCE


@pytest.mark.parametrize("device", ["A100"], indirect=True)
def test_the_bound_holds_through_a_trainer(device):
    task = Task(nn.Linear(4096, 64, bias=False), lambda net, batch: (net(batch[0]) - net(batch[1])).sum())
    pair = cancelling(0.98 * 2**-12, 4096)[1].split(4, dim=1)
    assert 0.1 < clipped_sum(task, TensorDataset(*pair), CLIP).norm() / CLIP <= 1 + TOLERANCE


@drawn(60)
@given(st.integers(0, 99), st.sampled_from([2, 6, 20]), st.sampled_from([3, 300]), st.sampled_from([0, 10, 1e4]))
def test_the_stated_errors_cover_the_true_ones(seed, positions, width, shared):
    torch.manual_seed(seed)
    left, right = torch.randn(2, positions, 5), torch.randn(2, positions, width) + shared * torch.randn(width)
    left -= left.mean(1, keepdim=True)
    exact = left.double().mT @ right.double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forms, "batched_product", truncating_product(8, 25))
        norms = Outer(left, right).norms()
    assert ((norms.squared - exact.square().sum((1, 2))).abs() <= norms.error).all()
    added = truncating_product(8, 25)((0.3 * left).mT, right) / 0.3
    assert ((added - exact).norm(dim=(1, 2)) <= torch.finfo(torch.float32).eps * norms.drift.sqrt()).all()


def test_the_rounding_of_the_weighted_sum_cannot_pass_the_clip():
    """The float64 norm is all but exact. It is the cast to the sum's float32 that pulls the two inputs apart."""
    first = torch.full((1, 1, 64), 1 + 2**-24, dtype=torch.float64)
    inputs = torch.cat([first + 2e-8, first - 2e-8], dim=1)
    grads = torch.tensor([[[1.0], [-1.0]]], dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClippedSum, "can_look", False)
        assert moved(Outer(1e6 * grads, inputs), (1, 64)) <= 1 + TOLERANCE


@pytest.mark.parametrize("device", ["CPU", "accelerator"], indirect=True)
def test_long_sequences_are_barely_overclipped_and_never_written_out(device, monkeypatch):
    monkeypatch.delattr(ClippedSum, "add_example")
    form = Outer(torch.randn(1, 256, 4096), torch.randn(1, 256, 512) + torch.randn(512))
    assert (0.998 if device == "CPU" else 0.99) < moved(form, (4096, 512)) <= 1


@pytest.mark.parametrize("device", ["accelerator"], indirect=True)
@pytest.mark.parametrize("name", ["ViT", "BERT, masked words"])
def test_stock_models_are_clipped_exactly_on_an_accelerator(name, device):
    model, loss, data = MODELS[name]
    assert_exact(Task(model(), loss), data())
