"""Lightning's loop is handed tickets, not data.

The strategy draws a batch when it takes a step. So the sample never reaches a hook, and reading ahead books nothing.
"""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

from lightning.pytorch import LightningModule

from lightning_dp._compat.lightning_internals import spare_from_batch_hook
from lightning_dp.core.record import RunRecord
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.errors import PrivacyError


class Ticket:
    """Stands for one batch."""

    def __getitem__(self, key: Any) -> NoReturn:
        raise PrivacyError(
            "`trainer.train_dataloader` yields no data in private training, since ε does not cover what is read "
            "outside `training_step`. For a statistic of the training data, use `lightning_dp.private_mean`."
        )


class TicketLoader:
    """What Lightning holds as the train loader. `poisson` has the data."""

    def __init__(self, poisson: PoissonLoader, module: LightningModule, record: RunRecord) -> None:
        self.poisson, self._module = poisson, module
        self._accumulation, ledger = module.trainer.accumulate_grad_batches, record.ledger
        self.process_batch_size = poisson.population.batch_size * self._accumulation
        self.logical_batch_size = self.process_batch_size * module.trainer.world_size
        if ledger.plan and ledger.steps and record.process_batch_size == self.process_batch_size:
            # On another number of processes, the sample rate stays and each one's share changes.
            self.logical_batch_size = ledger.plan.batch_size

    def __getattr__(self, name: str) -> Any:
        """User code reads `trainer.train_dataloader.dataset` and the like."""
        if name.startswith("_") or name in ("poisson", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.poisson.original, name)

    def __len__(self) -> int:
        return math.ceil(self.poisson.population.size / self.logical_batch_size) * self._accumulation

    def __iter__(self) -> Iterator[Ticket]:
        self.poisson.start_epoch()
        return self._tickets()

    def _tickets(self) -> Iterator[Ticket]:
        ticket = Ticket()
        for _ in range(len(self)):
            spare_from_batch_hook(self._module, ticket)
            yield ticket
