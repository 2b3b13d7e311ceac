"""What `--epsilon`, `--noise-multiplier`, `--no-privacy` and `--ledger` do to the `trainer` section of a config."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning_dp
from lightning_dp.cli.usage_errors import UsageError

Section = dict[str, Any]


@dataclass(frozen=True)
class PrivacyOptions:
    """At most one of the first three is set. With none, the config stands as written."""

    epsilon: float | None = None
    noise_multiplier: float | None = None
    no_privacy: bool = False
    ledger: Path | None = None

    def apply(self, trainer: Section) -> None:
        callbacks = trainer["callbacks"] or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        budgets = [callback for callback in callbacks if _is_a(callback, lightning_dp.PrivacyBudget)]

        if self.no_privacy:
            if _is_private(trainer["strategy"]):
                trainer["strategy"] = "auto"
            callbacks = [c for c in callbacks if not is_privacy_callback(pkgutil.resolve_name(c["class_path"]))]
        elif self.noise_multiplier is not None:
            _private_strategy(trainer)["noise_multiplier"] = self.noise_multiplier
            callbacks = [callback for callback in callbacks if callback not in budgets]
        elif self.epsilon is not None:
            _private_strategy(trainer)
            if not budgets:
                budgets = [{"class_path": "lightning_dp.PrivacyBudget", "init_args": {}}]
                callbacks = [*callbacks, *budgets]
            for budget in budgets:
                _set_epsilon(budget["init_args"], self.epsilon)
        if self.ledger is not None:
            if not any(budget in callbacks for budget in budgets):
                raise UsageError("--ledger pays for a run with a budget, and this run has none. Give --epsilon.")
            for budget in budgets:
                budget["init_args"]["ledger"] = str(self.ledger.expanduser().resolve())
        trainer["callbacks"] = callbacks


def _set_epsilon(budget: Section, epsilon: float) -> None:
    if budget.get("phases"):
        terms = {name: value for name, value in budget.items() if name != "ledger"}
        budget |= lightning_dp.PrivacyBudget(**terms).budget.arguments_at(epsilon)
    budget["epsilon"] = epsilon


def _private_strategy(trainer: Section) -> Section:
    """The arguments of the config's private strategy. DPStrategy is added if the config chose no strategy."""
    if trainer["strategy"] == "auto":
        trainer["strategy"] = {"class_path": "lightning_dp.DPStrategy", "init_args": {}}
    if not _is_private(trainer["strategy"]):
        raise UsageError(f"`trainer.strategy` is {trainer['strategy']!r}, but privacy needs lightning_dp.DPStrategy.")
    return trainer["strategy"]["init_args"]


def _is_private(strategy: Section | str) -> bool:
    return _is_a(strategy, lightning_dp.DPStrategy) or _is_a(strategy, lightning_dp.DistributedDPStrategy)


def _is_a(entry: Section | str, base: type) -> bool:
    return isinstance(entry, dict) and issubclass(pkgutil.resolve_name(entry["class_path"]), base)


def is_privacy_callback(kind: type) -> bool:
    return any(base.__module__.startswith(("lightning_dp.callbacks", "lightning_dp.strategy")) for base in kind.__mro__)
