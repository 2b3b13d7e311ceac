"""Gets scores, labels and a loss from an ordinary module, for a batch of one row."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.alone import loss_in
from lightning_dp.gradients.examples import map_leaves

#: Called with the module and a batch.
BatchFunction = Callable[[Any, Any], Any]

_GIVE_PREDICT = "Pass `predict=lambda module, batch: (scores, labels)` to `PrivateMetric`."
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")


class Prediction(NamedTuple):
    scores: Tensor
    labels: Tensor
    #: Whether a lone score is a logit and not a probability. None if nobody has said.
    is_logit: bool | None


@dataclass(frozen=True)
class Reader:
    """Every choice that it makes depends on the one row that it is given."""

    #: None if no metric needs predictions.
    classes: int | None
    wants_loss: bool
    predict: BatchFunction | None
    logits: bool | None
    loss: BatchFunction | None

    def read(self, module: LightningModule, batch: Any, is_held_out: bool) -> tuple[Prediction | None, Tensor | None]:
        found, loss = None, None
        if self.classes and self.predict:
            found = self._checked(self.predict(module, _copy(batch) if self.wants_loss else batch))
        elif self.classes and is_held_out and is_overridden("validation_step", module):
            with _LossInputs(self.classes, stops=True) as seen, contextlib.suppress(_Found):
                _call_step(module.validation_step, batch)
            found = seen.prediction
        is_looking = bool(self.classes) and found is None
        needs_step = self.wants_loss and not self.loss
        if is_looking or needs_step:
            seen = _LossInputs(self.classes or 0, stops=not needs_step)
            with seen if is_looking else contextlib.nullcontext(), contextlib.suppress(_Found):
                loss = loss_in(_call_step(module.training_step, batch))
            found = found or seen.prediction
        if self.classes and found is None:
            found = self._checked(_forward(module, _copy(batch)))
        if self.wants_loss and self.loss:
            loss = torch.as_tensor(self.loss(module, batch)).float().mean()
        return found, loss if self.wants_loss else None

    def _checked(self, output: Any) -> Prediction:
        if not (isinstance(output, list | tuple) and len(output) == 2 and all(isinstance(t, Tensor) for t in output)):
            raise PrivacyError(f"A prediction must be two tensors, the scores and the labels. {_GIVE_PREDICT}")
        return Prediction(output[0], output[1], self.logits)


def by_class(scores: Tensor, labels: Tensor, is_logit: bool | None, classes: int) -> tuple[Tensor, Tensor]:
    """From [row, *any layout] to finite scores as [row, prediction, class] and whole labels as [row, prediction]."""
    rows, each = len(labels), labels[0].numel()
    labels = labels.reshape(rows, each).to(scores.device)
    labels = (
        labels.float().nan_to_num(-1, -1, -1).round().clamp(-1, classes) if labels.is_floating_point() else labels
    ).long()
    if scores[0].numel() == each and not scores.is_floating_point():
        return (scores.reshape(rows, each, 1) == torch.arange(classes, device=scores.device)).float(), labels
    scores = scores.float().nan_to_num(torch.finfo(torch.float32).min)  # so NaN is the lowest score
    if scores[0].numel() == each and classes == 2:
        if is_logit is None:
            raise PrivacyError(
                "`PrivateMetric` must know whether the scores are logits or probabilities, since guessing it from a "
                "batch lets one example change the others. Pass `logits=True` or `logits=False`."
            )
        chance = (scores.sigmoid() if is_logit else scores.clamp(0, 1)).reshape(rows, each)
        return torch.stack([1 - chance, chance], -1), labels
    if scores.dim() > 3 and scores.shape[2] == classes:  # torchmetrics' layout, (batch, class, ...)
        scores = scores.movedim(2, -1)
    if scores.shape[-1] != classes or scores[0].numel() != each * classes:
        raise PrivacyError(
            f"The scores do not hold one number for each label and each of {classes} classes. {_GIVE_PREDICT}"
        )
    return scores.reshape(rows, each, classes), labels


class _Found(BaseException):
    """The rest of the step is not needed."""


class _LossInputs(TorchFunctionMode):
    """Notes what the first classification loss with this many classes is given: the model's scores, and the labels."""

    def __init__(self, classes: int, stops: bool) -> None:
        super().__init__()
        self._classes, self._stops = classes, stops
        self.prediction: Prediction | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self.prediction is None:
            self.prediction = self._prediction(func, args, kwargs or {})
            if self.prediction and self._stops:
                raise _Found
        return func(*args, **kwargs or {})

    def _prediction(self, func: Any, args: tuple, options: dict) -> Prediction | None:
        if func is F.cross_entropy or func is F.nll_loss:
            scores, labels = args[:2]
            axis = min(1, scores.dim() - 1)
            if scores.shape[axis] == self._classes:
                labels = labels.argmax(axis) if labels.is_floating_point() else labels
                return Prediction(scores.clone(), labels.masked_fill(labels == options["ignore_index"], -1), True)
        elif self._classes == 2 and (func is F.binary_cross_entropy_with_logits or func is F.binary_cross_entropy):
            return Prediction(args[0].clone(), args[1].clone(), func is F.binary_cross_entropy_with_logits)
        return None


def _call_step(step: Callable[..., Any], batch: Any) -> Any:
    """`batch_idx` is optional. It is always 0, since a row's batch depends on the other rows."""
    return step(_copy(batch), *[0] * (len(inspect.signature(step).parameters) > 1))


def _copy(batch: Any) -> Any:
    """A step may write to its batch, which may be needed again."""
    return map_leaves(lambda leaf: leaf.clone() if issubclass(type(leaf), Tensor) else leaf, batch)


def _forward(module: LightningModule, batch: Any) -> tuple[Any, Any]:
    if is_overridden("forward", module):
        if isinstance(batch, list | tuple) and len(batch) > 1:
            return _scores_in(module(*batch[:-1])), batch[-1]
        if isinstance(batch, Mapping) and (key := next((key for key in _LABEL_KEYS if key in batch), None)):
            return _scores_in(module(**{name: batch[name] for name in batch if name != key})), batch[key]
    raise PrivacyError(
        f"`PrivateMetric` finds no predictions: no cross-entropy in the step has the metric's number of classes, and "
        f"`forward` cannot be given the batch without its labels. {_GIVE_PREDICT}"
    )


def _scores_in(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else output
