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

from lightning_dp.accounting import CHECKPOINT_KEY, Ledger, PrivacyReport
from lightning_dp.errors import PrivacyError

_MARK = "_privacy_ledgers"
METRIC_STATE = "metric_state"
_TRAINED = "trained_parameters"
ADAPTED = "adapted_parameters"
_NOT_PRIVATE = json.dumps(Ledger(run_id="", caveats={"unaccounted_start"}).to_dict())
# Training moves nearly every entry of a parameter, so about this many of them identify it.
_SAMPLE_SIZE = 256
# Weights are often stored at half their precision.
_PRECISIONS = (None, torch.float16, torch.bfloat16)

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


def privacy_report(model: nn.Module) -> PrivacyReport:
    """What a trained model's weights have cost, for a library that keeps its Trainer to itself.

    Args:
        model: A module that was trained privately, copied from one that was, or loaded from its checkpoint.

    Returns:
        The report of its run, with any others that a part of it has been through.

    Example:
        ```python
        print(privacy_report(model).epsilon)
        ```
    """
    ledgers = sorted(ledgers_of(model), key=lambda ledger: (len(ledger.earlier_runs), ledger.steps, len(ledger.means)))
    if not any(ledger.has_released for ledger in ledgers):
        raise PrivacyError("These weights have no privacy ledger, so nothing is known of their ε.")
    *others, latest = ledgers
    for other in others:
        latest.inherit(other)
    return latest.report()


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

    def note_saved(self, state_dict: Mapping[str, Any], ledger: Ledger) -> None:
        """A checkpoint may hold other values than the model does, such as their running average."""
        named = self._model.named_parameters()
        saved = {state_dict[name]: self._before.get(value) for name, value in named if name in state_dict}
        _remember(saved, saved, _as_text(ledger))

    def end(self, ledger: Ledger) -> None:
        """Only what has changed stays marked, so a refused fit leaves the model as it was."""
        _private_fits.discard(self)
        for module, marks in self._old_marks.items():
            vars(module).pop(_MARK, None)
            if marks is not None:
                vars(module)[_MARK] = marks
        if changed := self.note(ledger):
            _mark(self._model, changed, _as_text(ledger))


def note_later_release(model: nn.Module, ledger: Ledger) -> None:
    """What is released after a fit is usually put into its model, so the model's ε must include it."""
    vars(model)[_MARK] = [*vars(model).get(_MARK, ()), _as_text(ledger)]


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
    digests = (hash(_sample(parameter)) for parameter in module.parameters(recurse=False))
    remembered = {_ledger_of_digest[digest] for digest in digests if digest in _ledger_of_digest}
    return sorted(remembered.union(vars(module).get(_MARK, ())))


def _as_text(ledger: Ledger) -> str:
    if "unsafe_seed" in ledger.caveats:  # A seeded run must leave the same model each time, but ids are random.
        ledger = replace(ledger, run_id="", means=[replace(mean, id="") for mean in ledger.means])
    return json.dumps(ledger.to_dict())


def _mark(model: nn.Module, parameters: Iterable[Tensor], text: str) -> None:
    """On each module above one of the parameters. It may be taken out and used alone, or absorb its adapter."""
    chosen = set(parameters)
    for module in model.modules():
        if module is model or not chosen.isdisjoint(module.parameters()):
            vars(module)[_MARK] = [text]


def _remember(parameters: Iterable[Tensor], before: Any, text: str) -> list[Tensor]:
    changed = []
    for parameter in parameters:
        samples, old = [_sample(parameter, dtype) for dtype in _PRECISIONS], before.get(parameter) or ()
        if not old or hash(samples[0]) != old[0]:
            changed.append(parameter)
        # A new model may hold a constant too. And values that are known already were loaded, and not learned.
        for digest in (hash(sample) for sample in samples if len(set(sample)) > 1):
            if digest not in old and not (text == _NOT_PRIVATE and digest in _ledger_of_digest):
                _ledger_of_digest[digest] = text
    return changed


def _digests(parameters: Iterable[Tensor]) -> dict[Tensor, list[int]]:
    return {parameter: [hash(_sample(parameter, dtype)) for dtype in _PRECISIONS] for parameter in parameters}


def _sample(parameter: Tensor, dtype: torch.dtype | None = None) -> tuple[complex, ...]:
    """Empty where the values are not plainly there, as in a lazy parameter. A sharded one gives its own rows'."""
    parameter = parameter.detach().to_local() if hasattr(parameter, "to_local") else parameter  # type: ignore[attr-defined]
    is_plain = type(parameter) in (nn.Parameter, Tensor) and parameter.layout == torch.strided
    if not (is_plain and parameter.device.type in ("cpu", "cuda", "mps") and parameter.untyped_storage().nbytes()):
        return ()
    values = parameter.detach().flatten()
    values = values[:: 1 + len(values) // _SAMPLE_SIZE].cpu()
    return tuple((values.to(dtype) if dtype and values.is_floating_point() else values).tolist())


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or _private_fits or optimizer in _plain_optimizers:
        return
    _plain_optimizers.add(optimizer)
    for group in optimizer.param_groups:
        for parameter, digest in _digests(group["params"]).items():
            _before_plain_training.setdefault(parameter, digest)


def list_trained_parameters(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Name in the checkpoint's record those values that training has made. The others may be public."""
    saved = checkpoint.get("state_dict", {})
    names = (name for name, _ in model.named_parameters() if name in saved)
    checkpoint[CHECKPOINT_KEY][_TRAINED] = [name for name in names if hash(_sample(saved[name])) in _ledger_of_digest]
    modules = model.named_modules(remove_duplicate=False)
    metrics = tuple(f"{name}." for name, module in modules if hasattr(type(module), "metric_state"))
    if exact := [name for name in saved if name.startswith(metrics)]:
        checkpoint[CHECKPOINT_KEY][METRIC_STATE] = exact
    if base := adapted_parameters(model):
        checkpoint[CHECKPOINT_KEY][ADAPTED] = base


def adapted_parameters(model: nn.Module) -> list[str]:
    """The names of the frozen parameters under a LoRA adapter, unless private training has made their values."""
    named = dict(model.named_parameters(remove_duplicate=False))
    if not any("lora_" in name.lower() for name in named):
        return []
    # PEFT says which part it has adapted. Without that, the whole model is taken for the base.
    bases = [module for module in model.modules() if "peft_config" in vars(module)] or [model]
    frozen = {value for base in bases for value in base.parameters() if not value.requires_grad and value.numel() > 1}
    if not any(value.requires_grad for value in named.values()):  # as after `freeze()`, which hides what was trained
        return []
    frozen = {value for value in frozen if _ledger_of_digest.get(hash(_sample(value))) in (None, _NOT_PRIVATE)}
    return [name for name, value in named.items() if value in frozen and "lora_" not in name.lower()]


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
    trained = set(record.get(_TRAINED, ())) if isinstance(record, dict) else set()
    _remember((value for name, value in model.named_parameters() if name in trained), {}, text)


register_optimizer_step_pre_hook(_before_optimizer_step)
