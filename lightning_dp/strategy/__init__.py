"""Joins sampling, clipping, noise and the ledger to Lightning's loop."""

from lightning_dp.strategy.base import is_private
from lightning_dp.strategy.distributed import DistributedDPStrategy
from lightning_dp.strategy.single_device import DPStrategy

__all__ = ["DPStrategy", "DistributedDPStrategy", "is_private"]
