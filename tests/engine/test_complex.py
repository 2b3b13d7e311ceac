"""Real parameters that reach an operation as complex numbers, or through a cast, get their exact gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch import view_as_complex as as_complex
from torch.utils.data import TensorDataset

from tests.engine.helpers import assert_exact
from tests.helpers import FALLS_BACK, Task

pytestmark = pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}.*written out", "ignore:Casting complex values to real")

# Each takes a parameter of shape [8, 8, 2], a spectrum of shape [batch, 3, 8] and the real signal behind it.
USES = {
    "matmul": lambda w, z, x: z @ as_complex(w),
    "matmul from the left": lambda w, z, x: as_complex(w) @ z.mT,
    "adjoint": lambda w, z, x: z @ as_complex(w).mH,
    "linear with a bias": lambda w, z, x: F.linear(z, as_complex(w), as_complex(w)[0]),
    "addmm": lambda w, z, x: torch.addmm(as_complex(w)[0], z[0], as_complex(w)),
    "einsum": lambda w, z, x: torch.einsum("bti,io->bto", z, torch.complex(w[..., 0], w[..., 1])),
    "convolution": lambda w, z, x: F.conv1d(z.mT, as_complex(w)[..., None], as_complex(w)[0]),
    "transposed convolution": lambda w, z, x: F.conv_transpose1d(z.mT, as_complex(w)[..., None]),
    "table": lambda w, z, x: as_complex(w)[(x[..., 0] > 0).long()] * z,
    "recurrent cell": lambda w, z, x: torch.rnn_tanh_cell(z[0] / 9, z[0] / 9, as_complex(w), as_complex(w).T),
    "filter": lambda w, z, x: fft.irfft(z * as_complex(w)[0]),
    "one complex number": lambda w, z, x: z * as_complex(w)[0, 0] + 1,
    "phase": lambda w, z, x: z @ torch.polar(w[..., 0].exp(), w[..., 1]),
    "cast": lambda w, z, x: z * w.to(z.dtype)[..., 0].mean(0) + 1j,
    "plain cast": lambda w, z, x: z[:, 0, :, None, None] * w.to(z.dtype) + 1j,
    "transformed weight": lambda w, z, x: fft.irfft(z * fft.rfft(w[0].T.flatten()[:14])),
    "real part": lambda w, z, x: z.real @ as_complex(w).real - z.imag @ as_complex(w).conj().imag,
    "fixed complex matrix": lambda w, z, x: fft.fft(x[..., :8] @ w[..., 0]) @ fft.fft(torch.eye(8, dtype=x.dtype)),
}


def task_of(parameter, use):
    def loss(net, batch):
        output = use(net[0], fft.rfft(batch[0]), batch[0])
        return (output.abs() + output.real.sin()).mean()

    return Task(nn.ParameterList([parameter]), loss)


@pytest.mark.parametrize("name", USES)
def test_complex_weights_are_exact(name):
    assert_exact(task_of(0.3 * torch.randn(8, 8, 2), USES[name]), TensorDataset(torch.randn(5, 3, 14)))


@pytest.mark.parametrize("use", [lambda w, z, x: x.double() @ w.double().T, lambda w, z, x: w.double()[(x > 0).long()]])
def test_weights_that_are_cast_to_a_wider_type_are_exact(use):
    assert_exact(task_of(torch.randn(40, 14), use), TensorDataset(torch.randn(5, 1, 14)))
