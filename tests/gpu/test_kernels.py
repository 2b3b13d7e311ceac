"""The Triton kernels against plain torch in float64. Without a GPU they run in Triton's interpreter."""

import struct

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter has no bf16 products
triton = pytest.importorskip("triton")
tl = triton.language

from lightning_dp.core import chacha  # noqa: E402
from lightning_dp.engine.kernels import normalisation, outer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def linear_case():
    right = randn(3, 70, 150, dtype=HALF)
    return randn(3, 70, 40, dtype=HALF), right, outer.Window.of_matrix(70, 150), right


def convolution_case():
    images, geometry = randn(3, 9, 8, 5, dtype=HALF), ((3, 2), (2, 1), (1, 2), (1, 2))
    kernel, stride, padding, dilation = geometry
    patches = F.unfold(images.permute(0, 3, 1, 2).double(), kernel, dilation, padding, stride)
    patches = patches.view(3, 5, 6, -1).permute(0, 3, 2, 1).flatten(2)
    return randn(3, 50, 20, dtype=HALF), images, outer.Window((9, 8), 5, 10, *geometry), patches


@pytest.mark.parametrize("case", [linear_case, convolution_case])
def test_outer_products(case):
    left, right, window, patches = case()
    each = left.double().mT @ patches.double()
    assert_close(outer.norms(left, right, window)[0], each.square().sum((1, 2)))
    assert_close(outer.write_out(left.float(), right.float(), window, tf32=False), each)

    left[1, 0, 0], factors, total = torch.nan, torch.tensor([0.3, 0, 0.7], device=DEVICE), randn(*each.shape[1:])
    expected = total + 0.3 * each[0] + 0.7 * each[2]
    outer.add_weighted(total, factors, left, right, window)
    assert_close(total, expected)
    assert outer.norms(left, right, window)[0].isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("centred", [True, False])
def test_layer_norm_sums(centred):
    grads, inputs = randn(2, 37, 50), randn(2, 37, 50) + 3
    normalised = (F.layer_norm if centred else F.rms_norm)(inputs.double(), [50], eps=1e-3)
    of_weight, of_bias = normalisation.layer_sums(grads, inputs, 1e-3, centred)
    assert_close(of_weight, (grads * normalised).sum(1))
    assert_close(of_bias, grads.double().sum(1))


@pytest.mark.parametrize(("channels", "groups"), [(64, 32), (72, 12), (40, 1)])
def test_group_norm(channels, groups):
    pixels, grads = randn(2, 13, 11, channels) + 20, randn(2, 13, 11, channels)
    weight, bias = randn(channels), randn(channels)
    outputs, statistics = normalisation.group_forward(pixels, groups, weight, bias, 1e-5, torch.float32)
    of_pixels, sums = normalisation.group_backward(grads, pixels, groups, weight, statistics)
    for row in range(2):
        leaves = [tensor.double().requires_grad_() for tensor in (pixels[row : row + 1], weight, bias)]
        expected = F.group_norm(leaves[0].permute(0, 3, 1, 2), groups, *leaves[1:]).permute(0, 2, 3, 1)[0]
        gradients = torch.autograd.grad(expected, leaves, grads[row].double())
        for actual, wanted in zip((outputs[row], of_pixels[row], *sums[row]), (expected, *gradients), strict=True):
            assert_close(actual, wanted)


@triton.jit
def _key_stream(output, k0, k1, k2, k3, k4, k5, k6, k7):
    counter = tl.arange(0, 4)
    words = chacha.block(counter, k0, k1, k2, k3, k4, k5, k6, k7)
    for index in tl.static_range(16):
        tl.store(output + counter * 16 + index, words[index].to(tl.int32))


@pytest.mark.parametrize(
    ("key", "counter", "stream"),
    [  # RFC 8439, appendix A.1, test vectors 1 to 4
        (bytes(32), 0, "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
                       "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"),
        (bytes(32), 1, "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
                       "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f"),
        (bytes(31) + b"\x01", 1, "3aeb5224ecf849929b9d828db1ced4dd832025e8018b8160b82284f3c949aa5a"
                                 "8eca00bbb4a73bdad192b5c42f73f2fd4e273644c8b36125a64addeb006c13a0"),
        (b"\x00\xff" + bytes(30), 2, "72d54dfbf12ec44b362692df94137f328fea8da73990265ec1bbbea1ae9af0ca"
                                     "13b25aa26cb4a648cb9b9d1be65b2c0924a66c54d545ec1b7374f4872e99f096"),
    ],
)  # fmt: skip
def test_chacha_matches_the_published_vectors(key, counter, stream):
    output = torch.zeros(4, 16, dtype=torch.int32, device=DEVICE)
    launch = triton.jit(_key_stream.fn, do_not_specialize=[f"k{index}" for index in range(8)])
    launch[(1,)](output, *struct.unpack("<8i", key))
    assert output[counter].cpu().numpy().tobytes().hex() == stream


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_chacha_noise_is_independent_and_normal(dtype):
    count = 20_000_003 if DEVICE == "cuda" else 100_003
    values = torch.full((count + 5,), 4.0, dtype=dtype, device=DEVICE)
    chacha.add_normal(values[:count], torch.tensor(3.0, device=DEVICE), 0.5, bytes(range(200, 232)))
    assert (values[count:] == 4).all()
    normals = ((values[:count].double() * 2 - 4) / 3).cpu()
    assert stats.kstest(normals, "norm").pvalue > 1e-4
    assert normals.std() == pytest.approx(1, abs=4 / (2 * count) ** 0.5)
    for lag in (1, 256, 512, 2048):
        for power in (normals, (normals.square() - 1) / 2**0.5):
            assert abs((power[lag:] * power[:-lag]).mean()) < 4 / count**0.5
