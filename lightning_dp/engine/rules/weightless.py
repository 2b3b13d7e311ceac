"""Operations with no weights that vmap runs slowly or at the wrong precision."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dp.engine.arithmetic import precise
from lightning_dp.engine.rules.registry import RULES, all_shared, rule
from lightning_dp.engine.tape import Tape


def _classification_loss(
    loss: Callable[..., Tensor], tape: Tape, input: Tensor, target: Tensor, *, reduction: str, **options: Any
) -> Any:
    if not all_shared(options["weight"]) or _has_legacy_reduction(options):
        return NotImplemented
    scores, targets = tape.whole(input), tape.whole(target)
    rows = (scores, targets) if input.dim() == 1 else (scores.flatten(0, 1), targets.flatten(0, 1))
    only_picks = options["weight"] is None and not options.get("label_smoothing") and not targets.is_floating_point()
    if only_picks and scores.is_cuda and torch.is_autocast_enabled("cuda"):
        # CUDA's autocast would widen every class's log-probability, only to pick one of them.
        with torch.autocast("cuda", enabled=False):
            each = precise(loss(*rows, reduction="none", **options))
    else:
        each = loss(*rows, reduction="none", **options)
    each = each if input.dim() == 1 else each.unflatten(0, scores.shape[:2])
    # `SingleExampleMode` has already rewritten a mean over class indices as a sum.
    return _reduced(tape, each, reduction)


def _pointwise_loss(loss: Callable[..., Tensor], tape: Tape, *operands: Any, reduction: str, **options: Any) -> Any:
    """For losses that vmap has no rule for."""
    if _has_legacy_reduction(options) or not operands[0].dim() or any(t.shape != operands[0].shape for t in operands):
        return NotImplemented
    each = loss(*map(tape.whole, operands), reduction="none", **options)
    if reduction == "batchmean":
        return tape.mapped(each.flatten(1).sum(1) / len(operands[0]))
    return _reduced(tape, each, reduction)


def _row_loss(loss: Callable[..., Tensor], tape: Tape, *operands: Any, reduction: str, **options: Any) -> Any:
    """The same, for losses that take each row of their operands as a whole."""
    first, weight = operands[0], options.get("weight")
    if _has_legacy_reduction(options) or not all_shared(weight) or (weight is not None and weight.requires_grad):
        return NotImplemented
    if first.dim() < 2 or any(operand.shape[:1] != first.shape[:1] for operand in operands):
        return NotImplemented
    each = loss(*(tape.whole(operand).flatten(0, 1) for operand in operands), reduction="none", **options)
    return _reduced(tape, each.unflatten(0, (tape.size, len(first))), reduction)


_loss: Callable[..., Tensor]
for _loss in (F.cross_entropy, F.nll_loss):
    RULES[_loss] = partial(_classification_loss, _loss)
for _loss in (F.kl_div, F.margin_ranking_loss, F.soft_margin_loss):
    RULES[_loss] = partial(_pointwise_loss, _loss)
for _loss in (F.triplet_margin_loss, F.multi_margin_loss, F.multilabel_margin_loss):
    RULES[_loss] = partial(_row_loss, _loss)


@rule(F.gaussian_nll_loss)
def gaussian_nll_loss(tape: Tape, input: Tensor, target: Tensor, var: Any, *, reduction: str, **options: Any) -> Any:
    """It looks for negative variances, which vmap does not allow."""
    if not input.dim() or target.shape != input.shape or not isinstance(var, Tensor):
        return NotImplemented
    inputs, targets, variances = map(tape.whole, (input, target, var))
    return _reduced(tape, F.gaussian_nll_loss(inputs, targets, variances, reduction="none", **options), reduction)


def _has_legacy_reduction(options: dict[str, Any]) -> bool:
    return options["size_average"] is not None or options["reduce"] is not None


def _reduced(tape: Tape, each: Tensor, reduction: str) -> Tensor:
    """Within each example."""
    return tape.mapped(each if reduction == "none" else getattr(each.reshape(tape.size, -1), reduction)(1))


def _pool(pool: Callable[..., Any], rank: int, tape: Tape, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dim() != rank + 2 or kwargs.get("return_indices"):
        return NotImplemented
    return tape.unfolded(pool(tape.whole(input).flatten(0, 1), *args, **kwargs))


for _kind, _rank in product(("max", "avg", "adaptive_max", "adaptive_avg"), (1, 2, 3)):
    _function = getattr(F, f"{_kind}_pool{_rank}d")
    RULES[_function] = partial(_pool, _function, _rank)


@rule(torch.mean, Tensor.mean)
def mean(tape: Tape, input: Tensor, dim: Any = None, *rest: Any, **options: Any) -> Any:
    """As a sum, whose gradient is not written out. That of `mean` is, in a layout that can slow the layer before it."""
    is_plain = input.is_cpu and input.dtype is torch.float32 and input.dim() > 2 and input.numel()
    if not is_plain or all_shared(input) or not isinstance(dim, int | tuple | list) or options.keys() - {"keepdim"}:
        return NotImplemented
    axes = [range(1, input.dim() + 1)[axis] for axis in ([dim] if isinstance(dim, int) else dim)]
    if not axes:
        return NotImplemented
    whole = tape.whole(input)
    return tape.mapped(whole.sum(axes, *rest, **options) / math.prod(whole.shape[axis] for axis in axes))


@rule(F.dropout)
def dropout(tape: Tape, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or not p:
        return input
    if inplace and all_shared(input):
        return NotImplemented
    return tape.mapped(F.dropout(tape.whole(input), p, training, inplace))


@rule(F.one_hot)
def one_hot(tape: Tape, tensor: Tensor, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes < 0 else tape.mapped(F.one_hot(tape.whole(tensor), num_classes))


@rule(F.ctc_loss)
def ctc_loss(tape: Tape, log_probs: Tensor, targets: Tensor, *lengths: Any, reduction: str, **options: Any) -> Any:
    """For one sequence with its targets in a row. vmap has no rule for it."""
    if log_probs.dim() != 3 or log_probs.shape[1] != 1 or targets.dim() != 2:
        return NotImplemented
    frames, labels = (tape.whole(torch.as_tensor(length)).flatten() for length in lengths)
    rows = tape.whole(log_probs).squeeze(2).transpose(0, 1)
    losses = F.ctc_loss(rows, tape.whole(targets).squeeze(1), frames, labels, reduction="none", **options)
    if reduction == "mean":
        losses = losses / labels.to(losses.device).clamp(min=1)
    return tape.mapped(losses[:, None] if reduction == "none" else losses)
