"""What the privacy callbacks have in common."""

from typing import Self

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_dp.accounting import Request
from lightning_dp.errors import PrivacyError


class Private:
    """Marks the strategies that read privacy callbacks."""


class PrivacyCallback(Callback):
    """Sets policy for a private strategy. It never touches gradients, noise or the ledger."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not isinstance(trainer.strategy, Private):
            raise PrivacyError(
                f"`{type(self).__name__}` does nothing with `{type(trainer.strategy).__name__}`, so training would not "
                "be private. Write `Trainer(strategy=lightning_dp.DPStrategy(), ...)`, or `DistributedDPStrategy()` "
                "for several devices. Sharded strategies such as FSDP and DeepSpeed are not supported."
            )

    @classmethod
    def of(cls, trainer: Trainer) -> Self | None:
        found = [callback for callback in trainer.callbacks if isinstance(callback, cls)]  # type: ignore[attr-defined]
        if len(found) > 1:
            raise PrivacyError(f"The Trainer has {len(found)} `{cls.__name__}` callbacks. Keep one.")
        return found[0] if found else None


class RepeatedRelease(PrivacyCallback):
    """Its `request` is planned into the run's ε. It then releases through `strategy.is_due` and `release_sum`."""

    request: Request
