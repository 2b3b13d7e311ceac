"""Joins sampling, clipping, noise and the ledger to Lightning's loop."""

from lightning_dp.data.privacy_units import PrivacyUnits
from lightning_dp.strategy.base import is_private
from lightning_dp.strategy.distributed import DistributedDPStrategy
from lightning_dp.strategy.means import private_mean
from lightning_dp.strategy.single_device import DPStrategy

__all__ = ["DPStrategy", "DistributedDPStrategy", "PrivacyUnits", "is_private", "private_mean"]
