"""Gives user code random numbers of our choosing for a while."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from lightning_dp.gradients.branches import Randomness


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put them back afterwards."""
    of_torch, of_numpy, of_python = Randomness(device), np.random.get_bit_generator(), random.getstate()
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.set_bit_generator(np.random.PCG64(seed))
    random.seed(seed)
    try:
        yield
    finally:
        of_torch.restore()
        np.random.set_bit_generator(of_numpy)
        random.setstate(of_python)
