"""Gives user code random numbers of our choosing for a while."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_dp.engine.branches import Randomness

_numpy_random: Any = np.random  # NumPy's stubs leave out the functions that swap the global generator.


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put them back afterwards."""
    of_torch = Randomness(device)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    try:
        with python_seeded(seed):
            yield
    finally:
        of_torch.restore()


@contextlib.contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    """The same for NumPy and Python alone."""
    of_numpy, of_python = _numpy_random.get_bit_generator(), random.getstate()
    _numpy_random.set_bit_generator(np.random.PCG64(seed))
    random.seed(seed)
    try:
        yield
    finally:
        _numpy_random.set_bit_generator(of_numpy)
        random.setstate(of_python)


def python_random_state() -> object:
    """Of Python's and NumPy's global generators, to compare with `==`."""
    return random.getstate(), repr(np.random.get_state(legacy=False))
