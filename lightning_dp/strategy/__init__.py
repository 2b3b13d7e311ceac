"""Joins sampling, clipping, noise and the ledger to Lightning's loop."""

from lightning_dp.strategy.means import private_mean
from lightning_dp.strategy.single_device import DPStrategy

__all__ = ["DPStrategy", "private_mean"]
