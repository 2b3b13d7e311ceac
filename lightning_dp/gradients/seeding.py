"""Gives user code random numbers of our choosing for a while."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_dp.gradients.branches import Randomness

_numpy_random: Any = np.random  # its stubs leave out the functions that swap the global generator


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put them back afterwards."""
    of_torch, of_numpy, of_python = Randomness(device), _numpy_random.get_bit_generator(), random.getstate()
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    _numpy_random.set_bit_generator(np.random.PCG64(seed))
    random.seed(seed)
    try:
        yield
    finally:
        of_torch.restore()
        _numpy_random.set_bit_generator(of_numpy)
        random.setstate(of_python)
