"""`save_hyperparameters()` saves every argument, a table of patients too. This keeps data out of what is saved."""

import array
import contextlib
import enum
import os
from collections.abc import Callable, Mapping, MutableSequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_dp._compat import lightning_logs
from lightning_dp._compat.lightning_internals import MODULE_RECORDS
from lightning_dp.engine.trees import filled_slots
from lightning_dp.guards.no_trace.reach import fixed_parts

_CHECKPOINT_KEYS = (LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY)
_SETTINGS = (str, int, float, complex, type(None), type, enum.Enum, os.PathLike, range)


class Hyperparameters:
    """Leaves data out of what checkpoints and loggers get. The module's own `hparams` stay whole."""

    def __init__(self, earlier_units: Callable[[], int | None]) -> None:
        """`earlier_units` gives the size of the model's last training set, for a Trainer that has none."""
        self._earlier_units = earlier_units
        self._units: int | None = None
        self._waiting: list[Callable[[], None]] | None = None
        self._announced: set[str] = set()
        self._patches = contextlib.ExitStack()

    def filter_logs(self, loggers: list[Logger], waits_for_units: bool) -> None:
        """Lightning logs hyperparameters before it makes the train loader, so in a fit they wait for `set_units`."""
        self._waiting = [] if waits_for_units else None
        log = partial(self._when_units_are_known, self._log)
        for logger in loggers:
            self._patches.enter_context(lightning_logs.wrap_hyperparameter_log(logger, log, self._when_units_are_known))

    def set_units(self, units: int) -> None:
        self._units, waiting, self._waiting = units, self._waiting, None
        for call in waiting or ():
            call()

    def stop_filtering_logs(self) -> None:
        self._waiting = None
        self._patches.close()

    def filter_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in checkpoint.keys() & _CHECKPOINT_KEYS:
            checkpoint[key] = self._without_data(checkpoint[key])

    def _when_units_are_known(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._waiting is None:
            function(*args, **kwargs)
        else:
            self._waiting.append(partial(function, *args, **kwargs))

    def _log(self, log: Callable[..., None], params: Any = None, *args: Any, **kwargs: Any) -> None:
        log(self._without_data(params), *args, **kwargs)

    def _without_data(self, given: Any) -> Any:
        values = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
        units = self._units or self._earlier_units()
        dropped = {name for name, value in values.items() if holds_data(value, units)}
        if new := dropped - self._announced:
            self._announced |= new
            rank_zero_warn(
                f"{', '.join(f'`{name}`' for name in sorted(new))} could hold training data, and will not be saved or "
                "logged with the hyperparameters. Give it to `load_from_checkpoint` as an argument. To silence this, "
                "write `save_hyperparameters(ignore=[...])`."
            )
        return {name: value for name, value in values.items() if name not in dropped} if dropped else given


def holds_data(value: Any, units: int | None) -> bool:
    """Whether it leads to a table, an array or a dataset, or has room for an entry for every unit."""
    waiting, seen, entries = [(value, False)], {}, 0
    while waiting:
        value, is_in_module = waiting.pop()
        if isinstance(value, str) and not is_in_module and units and len(value.split(maxsplit=units)) >= units:
            return True
        if isinstance(value, _SETTINGS) or id(value) in seen or getattr(value, "ndim", None) == 0:
            continue
        seen[id(value)] = value
        if isinstance(value, nn.Module):
            waiting += ((item, True) for name, item in vars(value).items() if name not in MODULE_RECORDS)
        elif is_in_module and isinstance(value, Tensor):  # A module's tensors are its weights and caches.
            continue
        elif _is_table(value):
            return True
        elif isinstance(value, Mapping | MutableSequence | tuple | set | frozenset):
            items = list(value.values() if isinstance(value, Mapping) else value)
            own = 0 if _is_configuration(value) else len(items)
            entries += 0 if is_in_module else own  # The layers' many short tuples say nothing together.
            if units and max(own, entries) >= units:
                return True
            waiting += ((item, is_in_module) for item in items)
        else:
            parts = (*getattr(value, "__dict__", {}).values(), *filled_slots(value).values(), *fixed_parts(value))
            waiting += ((part, is_in_module) for part in parts)
    return False


def _is_configuration(value: Any) -> bool:
    """Settings have names, and values of several types. Records under their ids are all of one."""
    if not isinstance(value, Mapping):
        return False
    is_mixed = len(set(map(type, value.values()))) > 1 and all(str(key).isidentifier() for key in value)
    return is_mixed or all(isinstance(item, nn.Module | nn.Parameter) for item in value.values())


def _is_table(value: Any) -> bool:
    if isinstance(value, Mapping | MutableSequence | tuple) and not isinstance(value, bytearray | array.array):
        return False
    kind = type(value)
    is_array = any(hasattr(kind, name) for name in ("__array__", "__arrow_c_stream__", "__dataframe__", "__next__"))
    is_indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return is_array or is_indexed or isinstance(value, Dataset)
