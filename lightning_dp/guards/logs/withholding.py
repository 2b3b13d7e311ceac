"""Keeps values computed from training data out of logs, metric objects and callbacks."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_warn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_dp._compat import lightning_internals
from lightning_dp.engine.trees import flatten, map_leaves
from lightning_dp.engine.withheld import Withheld, is_withheld, withhold
from lightning_dp.errors import PrivacyError
from lightning_dp.guards.no_trace.guard import StateGuard

_HOW_TO_SEE = (
    'For a noised curve within ε, add the callback `PrivateMetric("loss", data="training", loss_bound=...)`. '
    "Or log validation metrics, or pass `log_raw_metrics=True` to the strategy; ε covers neither."
)


@contextlib.contextmanager
def shadowed(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set instance attributes for a while, past `nn.Module.__setattr__`."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class Withholding:
    def __init__(self, trainer: Trainer, guard: StateGuard, raw_metrics: bool) -> None:
        self._trainer, self._raw_metrics = trainer, raw_metrics
        with guard.step():
            modules = guard.snapshot.instances()
        self._metrics = [module for module in modules if isinstance(module, Metric)]
        self._collections = [module for module in modules if isinstance(module, MetricCollection)]
        self._outlines = {id(metric): _outline(metric) for metric in self._metrics}
        self._names: set[str] = set()
        self._checked: set[str] = set()
        # By id, since a Metric's hash follows its state.
        self._starved: set[int] = set()
        self._announced = False
        self._metric_value = math.nan

    @property
    def has_withheld_metrics(self) -> bool:
        return bool(self._starved)

    def metrics_giving(self, value: float) -> contextlib.AbstractContextManager[None]:
        """Inside a step, a metric object returns this value in place of NaN."""
        return shadowed(self, _metric_value=value)

    @contextlib.contextmanager
    def during_fit(self) -> Iterator[None]:
        """Between steps, leave out whatever is computed from placeholders or from metrics that got no updates."""
        results = lightning_internals.training_log(self._trainer)
        with contextlib.ExitStack() as stack:
            if not self._raw_metrics:
                stack.enter_context(shadowed(results, log=partial(self._log_between_steps, results.log)))
                for metric in self._metrics:
                    stack.enter_context(shadowed(metric, compute=partial(self._compute, metric, metric.compute)))
            yield

    @contextlib.contextmanager
    def during_step(self) -> Iterator[None]:
        """Inside a step, nothing is logged and no metric is updated."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(shadowed(self._trainer.lightning_module, log=self._log, log_dict=self._log_dict))
            # A callback holds the module's own `log`, which ends here.
            results = lightning_internals.training_log(self._trainer)
            stack.enter_context(shadowed(results, log=lambda hook, name, *_, **__: self._log(name)))
            if self._trainer.loggers:
                stack.enter_context(lightning_internals.with_loggers(self._trainer, [DummyLogger()]))
            for metric in self._metrics:
                starve = partial(self._starve, metric)
                stack.enter_context(shadowed(metric, update=starve, forward=starve, compute=starve))
            for collection in self._collections:  # it would group its members by their equal, empty states
                stack.enter_context(shadowed(collection, update=collection.forward))
            yield

    def announce(self, attributes: Set[str] = frozenset()) -> None:
        """Say once what is withheld, and refuse anything that waits for it."""
        if self._raw_metrics:
            return
        if self._names != self._checked:
            self._checked = set(self._names)
            self._refuse_monitors()
        if not self._announced and (self._names or self._starved or attributes):
            self._announced = True
            listed = ", ".join(f"`{name}`" for name in sorted(self._names | attributes)) or "metric objects"
            rank_zero_warn(f"Training metrics ({listed}) are withheld, since they have no noise. {_HOW_TO_SEE}")

    def _refuse_monitors(self) -> None:
        withheld = {name + suffix for name in self._names for suffix in ("", "_step", "_epoch")}
        for watcher in (*lightning_internals.callbacks(self._trainer), *self._trainer.lr_scheduler_configs):
            if isinstance(monitor := getattr(watcher, "monitor", None), str) and monitor in withheld:
                raise PrivacyError(
                    f"`{type(getattr(watcher, 'scheduler', watcher)).__name__}` monitors `{monitor}`, which is "
                    f"computed from training data without noise and so is withheld. {_HOW_TO_SEE}"
                )

    def _log(self, name: str, *_: Any, **__: Any) -> None:
        self._names.add(name)

    def _log_dict(self, dictionary: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self._names.update(dictionary.keys())

    def _starve(self, metric: Metric, *_: Any, **__: Any) -> Any:
        self._starved.add(id(metric))
        return map_leaves(lambda leaf: torch.full_like(leaf, self._metric_value), self._outlines[id(metric)])

    def _is_starved(self, metric: Metric) -> bool:
        if id(metric) in self._starved and not _was_updated(metric):
            return True
        leaves: list[Any] = []
        flatten(metric.metric_state, leaves)  # a hook may have fed it placeholders
        return any(isinstance(leaf, Withheld) for leaf in leaves)

    def _compute(self, metric: Metric, compute: Callable[[], Any]) -> Any:
        return withhold(self._outlines[id(metric)]) if self._is_starved(metric) else compute()

    def _log_between_steps(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        if self._is_starved(value) if isinstance(value, Metric) else is_withheld(value):
            self._names.add(name)
            self.announce()
        else:
            log(hook, name, value, **options)


def _was_updated(metric: Metric) -> bool:
    """A wrapper keeps no count of its own."""
    _, *inner = (module for module in metric.modules() if isinstance(module, Metric))
    return any(map(_was_updated, inner)) if inner else metric.update_called


def _outline(metric: Metric) -> Any:
    """Zeros in the shape of the metric's value, so that code which unpacks or indexes that value keeps running."""
    with warnings.catch_warnings(action="ignore"):
        try:
            # Past the cache; and on a copy of a wrapper, which may note what it computes.
            value = type(metric).compute(metric.clone() if isinstance(metric, WrapperMetric) else metric)
        except Exception:  # many have no value before their first update
            value = 0.0
    return map_leaves(lambda leaf: torch.zeros(getattr(leaf, "shape", ()), device=metric.device), value)
