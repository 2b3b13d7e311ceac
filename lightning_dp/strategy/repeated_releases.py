"""The releases that steps pay for beside their gradient, such as private metrics."""

from torch import Tensor

from lightning_dp.accounting import Ledger
from lightning_dp.core import SecretRandom, release_sum
from lightning_dp.core.release import Processes
from lightning_dp.errors import PrivacyError


class RepeatedReleases:
    """A fit makes only those that its own steps have paid for. No step is taken twice, so no release is either."""

    def __init__(self, ledger: Ledger, random: SecretRandom, processes: Processes) -> None:
        assert ledger.plan is not None
        self._ledger, self._random, self._processes = ledger, random, processes
        self._series = {series.request.name: series for series in ledger.plan.series}
        self._used = {name: series.paid_for(ledger.steps) for name, series in self._series.items()}

    def is_due(self, name: str) -> bool:
        return name in self._series and self._series[name].paid_for(self._ledger.steps) > self._used[name]

    def release(self, name: str, own_sum: Tensor) -> tuple[Tensor, float]:
        if not self.is_due(name):
            raise PrivacyError(f"No release of `{name}` is paid for at step {self._ledger.steps:,}.")
        series = self._series[name]
        self._used[name] = series.paid_for(self._ledger.steps)
        return release_sum(own_sum, series.sigma, self._random, self._processes), series.sigma
