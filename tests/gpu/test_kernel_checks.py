"""No kernel is used before it has given a known answer. One that is wrong, or cannot be built, is replaced."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_dp.core import SecretRandom
from lightning_dp.core.noise_check import check_kernels
from lightning_dp.engine import kernels
from tests.engine.test_layers import wavy_loss
from tests.helpers import Task, assert_exact

pytest.importorskip("triton")

from lightning_dp.core import chacha
from lightning_dp.engine.kernels import normalisation, outer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning", "error:The Triton")


@pytest.fixture(autouse=True)
def with_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "can_run", lambda tensor: tensor.device.type == DEVICE)
    monkeypatch.setattr(kernels, "on_tensor_cores", lambda left, right: kernels.can_run(left))
    kernels.forget_checks()
    yield
    kernels.forget_checks()


def no_compiler(*_, **__):
    raise RuntimeError("Failed to find C compiler.")


def messages_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(warning.message) for warning in caught if "Triton kernels" in str(warning.message)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sound_noise_kernel_is_used(dtype):
    values, expected = torch.zeros(2, 100, dtype=dtype, device=DEVICE)
    check_kernels([values])
    SecretRandom((0,)).add_normal(values, 1.0)
    chacha.add_normal(expected, expected.new_ones(()), 1.0, SecretRandom((0,)).bytes(32))
    assert torch.equal(values, expected)


ADD_NORMAL = chacha.add_normal
BROKEN_NOISE = {
    "adds nothing": lambda values, std, scale, key: values.mul_(scale),
    "a little too quiet": lambda values, std, scale, key: ADD_NORMAL(values, std * 0.999, scale, key),
    "ignores part of the key": lambda values, std, scale, key: ADD_NORMAL(values, std, scale, key[:28] + bytes(4)),
    "gives NaN": lambda values, std, scale, key: values.fill_(torch.nan),
    "cannot be built": no_compiler,
}


@pytest.mark.parametrize(("fault", "at_start"), [*((fault, True) for fault in BROKEN_NOISE), ("adds nothing", False)])
def test_a_broken_noise_kernel_gives_way_to_the_cpu_with_one_message(fault, at_start, monkeypatch):
    monkeypatch.setattr(chacha, "add_normal", BROKEN_NOISE[fault])
    values, random = torch.zeros(100_000, device=DEVICE), SecretRandom((0,))
    early = messages_of(lambda: check_kernels([values])) if at_start else []
    late = messages_of(lambda: [random.add_normal(half, 3.0, 0.5) for half in values.chunk(2)])
    assert (len(early), len(late)) == (at_start, not at_start)
    assert float(values.std()) == pytest.approx(1.5, rel=0.01)


def halved(kernel):
    return lambda first, *args, **kwargs: kernel(first / 2, *args, **kwargs)


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (outer, "norms", lambda _: no_compiler),
        *((outer, name, halved) for name in ("norms", "add_weighted", "write_out")),
        *((normalisation, name, halved) for name in ("layer_sums", "group_backward")),
    ],
)
def test_a_broken_gradient_kernel_gives_way_to_torch_with_one_message(module, name, fault, monkeypatch):
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    net = nn.Sequential(nn.Conv2d(2, 8, 2), nn.GroupNorm(2, 8), nn.Flatten(2), nn.Linear(24, 40), nn.LayerNorm(40))
    task, data = Task(net, wavy_loss), TensorDataset(torch.randn(3, 2, 5, 7))
    (message,) = messages_of(lambda: assert_exact(task, data, accelerator=DEVICE, tolerance=1e-3))
    assert module.__name__ in message


def test_sound_gradient_kernels_pass_in_half_precision():
    like = torch.empty(0, dtype=torch.float16, device=DEVICE)
    assert kernels.OUTER.checked_for(like) is outer
    assert kernels.NORMALISATION.checked_for(like) is normalisation
