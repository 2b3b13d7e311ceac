"""An accountant that the user gives as an object: their own, or one of Opacus' or dp-accounting's."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol, Self

from lightning_dp.accounting.accountants import ACCOUNTANTS
from lightning_dp.accounting.gaussian import Releases
from lightning_dp.errors import PrivacyError

_PREFIX = "custom "


class Accountant(Protocol):
    """What `DPStrategy(accountant=...)` takes in place of a name.

    Its answer is reported only where it is at least that of the built-in PLD accountant, so a mistake in it cannot
    understate ε. An accountant of Opacus or dp-accounting can be given as it is.

    Example:
        ```python
        class Cautious:
            def epsilon(self, releases, delta):
                accountant = opacus.accountants.RDPAccountant()
                accountant.history = list(releases)
                return 1.1 * accountant.get_epsilon(delta)
        ```
    """

    def epsilon(self, releases: Sequence[Releases], delta: float) -> float:
        """An upper bound on the ε of Gaussian releases, each given as (σ, Poisson sample rate, how many times)."""


class OwnAccountant(str):
    """The name that a ledger stores, together with the object, which it does not."""

    _accountant: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def epsilon(self, releases: Sequence[Releases], delta: float) -> float:
        if hasattr(self._accountant, "epsilon"):
            return float(self._accountant.epsilon(releases, delta))
        accountant = copy.deepcopy(self._accountant)
        if hasattr(accountant, "history"):  # Opacus
            accountant.history += releases
        else:
            from lightning_dp.accounting.pld_rdp import as_event

            for sigma, rate, times in releases:
                accountant.compose(as_event(sigma, rate), times)
        return float(accountant.get_epsilon(delta))


def accountant_name(accountant: Any) -> str:
    """Check the `accountant` argument, and return the name that stands for it in a plan."""
    if isinstance(accountant, str) and (accountant in ACCOUNTANTS or accountant.startswith(_PREFIX)):
        return accountant
    methods = (getattr(accountant, method, None) for method in ("epsilon", "get_epsilon"))
    if isinstance(accountant, type) or not any(map(callable, methods)):
        raise PrivacyError(
            f"`accountant` must be one of {', '.join(map(repr, ACCOUNTANTS))}, or an object with the method "
            f"`epsilon(releases, delta)`, but is {accountant!r}."
        )
    name = OwnAccountant(_PREFIX + type(accountant).__name__)
    name._accountant = accountant
    return name
