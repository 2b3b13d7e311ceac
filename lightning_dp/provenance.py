"""What a model's weights have been trained on, so that ε follows them into a new Trainer or strategy.

There are two trails. A trained module is marked with its ledger as JSON, which copies and pickles keep, and which needs
no lightning_dp to load. This process also remembers trained values, which finds them again after `load_state_dict`.

Importing this file makes torch tell of optimizers outside a private fit. `_compat.lightning_patches` tells of the
modules that Lightning loads.
"""

import json
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightning_dp.accounting import CHECKPOINT_KEY, Ledger

_MARK = "_privacy_ledgers"
_NOT_PRIVATE = json.dumps(Ledger(run_id="", caveats={"unaccounted_start"}).to_dict())
# Training moves nearly every entry of a parameter, so about this many of them identify it.
_SAMPLE_SIZE = 256

_ledger_of_digest: dict[int, str] = {}
_private_fits: "weakref.WeakSet[Trail]" = weakref.WeakSet()
_plain_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
#: Each parameter's digest before one of those optimizers first stepped it.
_before_plain_training = WeakIdKeyDictionary()


def ledgers_of(model: nn.Module) -> list[Ledger]:
    """Those of all the training that any part of the model is known to have had."""
    note_plain_training()
    trails = {text for module in model.modules() for text in _own_trails(module)}
    return [Ledger.from_dict(json.loads(text)) for text in sorted(trails)]


class Trail:
    """Follows a model through one private fit."""

    def __init__(self, model: nn.Module) -> None:
        note_plain_training()  # Otherwise this fit's steps could pass for an earlier optimizer's.
        self._model = model
        self._before = _digests(model.parameters())
        self._old_marks = {module: vars(module).get(_MARK) for module in model.modules()}
        _private_fits.add(self)

    def begin(self, ledger: Ledger) -> None:
        """Before any step, since a callback may copy the model at any time."""
        trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        _mark(self._model, trainable, _as_text(ledger))

    def note(self, ledger: Ledger) -> list[Tensor]:
        """Remember the present values. Returns the parameters that the fit has changed."""
        return _remember(self._model.parameters(), self._before, _as_text(ledger))

    def end(self, ledger: Ledger) -> None:
        """Only what has changed stays marked, so a refused fit leaves the model as it was."""
        _private_fits.discard(self)
        for module, marks in self._old_marks.items():
            vars(module).pop(_MARK, None)
            if marks is not None:
                vars(module)[_MARK] = marks
        if changed := self.note(ledger):
            _mark(self._model, changed, _as_text(ledger))


def pack(model: nn.Module) -> None:
    """Turn what this process remembers into marks, before the model is sent to another."""
    note_plain_training()
    for module in model.modules():
        if trails := _own_trails(module):
            vars(module)[_MARK] = trails


def note_plain_training() -> None:
    """Remember what optimizers have done outside private fits since the last call."""
    _remember(list(_before_plain_training), _before_plain_training, _NOT_PRIVATE)
    _before_plain_training.clear()
    _plain_optimizers.clear()


def _own_trails(module: nn.Module) -> list[str]:
    digests = _digests(module.parameters(recurse=False)).values()
    remembered = {_ledger_of_digest[digest] for digest in digests if digest in _ledger_of_digest}
    return sorted(remembered.union(vars(module).get(_MARK, ())))


def _as_text(ledger: Ledger) -> str:
    if "unsafe_seed" in ledger.caveats:  # A seeded run must leave the same model each time, but ids are random.
        ledger = replace(ledger, run_id="", means=[replace(mean, id="") for mean in ledger.means])
    return json.dumps(ledger.to_dict())


def _mark(model: nn.Module, parameters: Iterable[Tensor], text: str) -> None:
    """On each module that holds one of the parameters, since it may be taken out and used alone."""
    chosen = set(parameters)
    for module in model.modules():
        if module is model or not chosen.isdisjoint(module.parameters(recurse=False)):
            vars(module)[_MARK] = [text]


def _remember(parameters: Iterable[Tensor], before: Any, text: str) -> list[Tensor]:
    changed = []
    for parameter in parameters:
        sample = _sample(parameter)
        if hash(sample) != before.get(parameter):
            changed.append(parameter)
            # A new model may hold a constant too. And values that are known already were loaded, and not learned.
            if len(set(sample)) > 1 and not (text == _NOT_PRIVATE and hash(sample) in _ledger_of_digest):
                _ledger_of_digest[hash(sample)] = text
    return changed


def _digests(parameters: Iterable[Tensor]) -> dict[Tensor, int]:
    return {parameter: hash(_sample(parameter)) for parameter in parameters}


def _sample(parameter: Tensor) -> tuple[complex, ...]:
    """Empty where the values are not plainly there, as in a lazy, sharded or quantised parameter."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    if not (is_plain and parameter.device.type in ("cpu", "cuda", "mps") and parameter.untyped_storage().nbytes()):
        return ()
    values = parameter.detach().flatten()
    return tuple(values[:: 1 + len(values) // _SAMPLE_SIZE].tolist())


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or _private_fits or optimizer in _plain_optimizers:
        return
    _plain_optimizers.add(optimizer)
    for group in optimizer.param_groups:
        for parameter, digest in _digests(group["params"]).items():
            _before_plain_training.setdefault(parameter, digest)


def mark_loaded(model: Any, checkpoint: Mapping[str, Any]) -> None:
    """The ledger is not parsed here: a damaged one must not stop a model that only predicts."""
    if not isinstance(model, nn.Module):
        return
    record = checkpoint.get(CHECKPOINT_KEY)
    text = json.dumps(record.get("ledger"), default=str) if isinstance(record, dict) else _NOT_PRIVATE
    loaded = [parameter for name, parameter in model.named_parameters() if name in checkpoint["state_dict"]]
    # A module that was once a whole model has a mark, even with no parameter of its own.
    for module in model.modules():
        if _MARK in vars(module) and set(module.parameters()) <= set(loaded):
            del vars(module)[_MARK]
    _mark(model, loaded, text)


register_optimizer_step_pre_hook(_before_optimizer_step)
