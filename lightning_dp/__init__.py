"""Differentially private training for PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_dp.accounting import PrivacyReport
    from lightning_dp.callbacks import AdaptiveClipping, NoiseDecay, PerSampleGradients, PrivacyBudget
    from lightning_dp.errors import PrivacyError
    from lightning_dp.gradients import fix_model, register_rule
    from lightning_dp.strategy import DistributedDPStrategy, DPStrategy, PrivacyUnits, is_private, private_mean

__all__ = [
    "AdaptiveClipping",
    "DPStrategy",
    "DistributedDPStrategy",
    "NoiseDecay",
    "PerSampleGradients",
    "PrivacyBudget",
    "PrivacyError",
    "PrivacyReport",
    "PrivacyUnits",
    "fix_model",
    "is_private",
    "private_mean",
    "register_rule",
]

# Searched in this order, lightest first, so that a name loads torch only if it needs it.
_HOMES = ("errors", "accounting", "gradients", "callbacks", "strategy")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return __all__
