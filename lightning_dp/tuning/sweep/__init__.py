"""Finds the operating point: the clip norm, ε, and the learning rate with its schedule."""

from lightning_dp.tuning.sweep.outcome import Tuning
from lightning_dp.tuning.sweep.own_module import tune

__all__ = ["Tuning", "tune"]
