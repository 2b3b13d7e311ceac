"""Start-up checks that a step still means the same when each example runs alone.

They protect accuracy; isolation is what protects privacy. They quote no value and leave no state behind.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients.alone import Alone, loss_in
from lightning_dp.gradients.arithmetic import ieee_float32, precise
from lightning_dp.gradients.branches import Randomness
from lightning_dp.gradients.engine import plain_gradient
from lightning_dp.gradients.seeding import seeded
from lightning_dp.gradients.state import StateGuard
from lightning_dp.gradients.torch_internals import plain_execution, replaced, tree_leaves

_SKETCH = 1021
# A step may initialise a weight from its batch. Copies of the largest would double the run's peak memory.
_LARGEST_WATCHED = 1 << 22
_DIVISIONS = {"truediv", "itruediv", "idiv", "div", "divide", "true_divide"}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_DRAWS = {"rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "normal", "uniform", "bernoulli"}


class _Additive(Alone):
    """Turns means into sums, so that weighted and masked means add up too. Turns off dropout and autocast."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        #: The relative error to expect in a gradient. Convolutions on an accelerator run in TF32 by default.
        self.rounding = 1e-5 if device.type == "cpu" else 1e-3
        #: Off where losses are compared, since a divisor may be the very counter that is looked for.
        self.drops_divisors = True
        #: Whether this batch has been cut to a shape that depends on its values.
        self.has_selected = False

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if func in _DROPOUTS:
            return args[0]
        if self.has_selected and name in _DRAWS:
            return self._constant_draw(func, args, kwargs)
        self.has_selected |= _selects(name, args)
        if kwargs.get("scale_grad_by_freq"):  # counted within each example, it still does its job
            kwargs = {**kwargs, "scale_grad_by_freq": False}
        elif kwargs.get("reduction") == "mean":
            kwargs = {**kwargs, "reduction": "sum"}
        elif func in (Tensor.mean, torch.mean) and len(args) == 1 and not kwargs and args[0].requires_grad:
            return args[0].sum()
        elif func in (Tensor.nanmean, torch.nanmean) and len(args) == 1 and not kwargs:
            return args[0].nansum()
        elif func is F.rrelu:  # it draws only for negative inputs, so one example shifts the others' random numbers
            kwargs = {**kwargs, "training": False}
        elif self.drops_divisors and name in _DIVISIONS and _is_normaliser(*args):
            return args[0]
        with torch.autocast(self._device.type, enabled=False):
            output = func(*args, **kwargs)
        if isinstance(output, Tensor) and output.requires_grad:
            self.rounding = max(self.rounding, 8 * torch.finfo(output.dtype).eps)
        return output

    def _constant_draw(self, func: Any, args: tuple, kwargs: dict) -> Tensor:
        """After `x[mask]`, which numbers an example draws would depend on how many rows the others kept."""
        randomness = Randomness(self._device)
        output = func(*args, **kwargs)
        randomness.restore()
        output.detach().fill_(0.5)
        return output

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is F.cross_entropy or func is F.nll_loss:
            return self.run(func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def _selects(name: str, args: tuple) -> bool:
    if name == "getitem":
        return any(isinstance(index, Tensor) and index.dtype is torch.bool for index in tree_leaves(args[1]))
    return name in ("masked_select", "nonzero", "argwhere") or (name == "where" and len(args) == 1)


def _is_normaliser(numerator: Any = None, denominator: Any = None) -> bool:
    """Whether a loss, or one sum for each task, is divided by a count or a total weight."""
    if not isinstance(numerator, Tensor) or numerator.grad_fn is None:
        return False
    if not isinstance(denominator, Tensor):
        return numerator.dim() == 0 and isinstance(denominator, int | float)
    is_total = numerator.dim() == 0 or (numerator.dim() == 1 and numerator.grad_fn.name().startswith("Sum"))
    return is_total and numerator.shape == denominator.shape and not denominator.requires_grad


class Rehearsal:
    """Runs the step on ordinary batches, repeatably, and undoes whatever it writes."""

    def __init__(self, model: nn.Module, step: Callable[[Sequence[int]], Any], parameters: Sequence[Tensor]) -> None:
        self._guard, self._step, self._parameters = StateGuard(model), step, parameters
        self._model = model
        self.mode = _Additive(parameters[0].device)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        self._guard.begin_step()
        self._guard.copy_values(_LARGEST_WATCHED)
        try:
            with torch.enable_grad(), plain_execution(), ieee_float32():
                yield
        finally:
            self._guard.end_pass()
            self._guard.end_step(keep=False)
            for parameter in self._parameters:
                parameter.grad = None

    def _run(self, rows: Sequence[int], seed: int) -> Any:
        self.mode.has_selected = False
        with seeded(seed, self._parameters[0].device), self.mode:
            return self._step(rows)

    def last_loss(self, *batches: Sequence[int]) -> float:
        """The loss of the last batch, when they run in turn."""
        with self._trial(), replaced(self.mode, "drops_divisors", False):
            loss = [loss_in(self._run(rows, seed=0)) for rows in batches][-1]
            return 0.0 if loss is None else float(loss.detach())

    def state_after(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """The buffers and watched weights, as a batch leaves them."""
        with self._trial():
            self._run(rows, seed=0)
            named = (*self._model.named_buffers(), *self._model.named_parameters())
            return {name: t.detach().to_dense().clone() for name, t in named if t.numel() <= _LARGEST_WATCHED}

    def sketch(self, rows: Sequence[int], seed: int, scale: float = 1.0) -> Tensor:
        """A short linear summary of the loss and its gradient. `scale` changes only how the gradient is rounded."""
        with self._trial():
            loss = loss_in(self._run(rows, seed))
            loss = None if loss is None else loss * scale
            gradient = plain_gradient(loss, self._parameters)
        parts = [torch.zeros(1) if loss is None else loss.detach().reshape(1)]
        for parameter in self._parameters:
            flat = precise(gradient.get(parameter, parameter.new_zeros(1))).to_dense().flatten()
            even = len(flat) - len(flat) % _SKETCH
            parts.append(flat[:even].view(-1, _SKETCH).sum(0) + F.pad(flat[even:], (0, _SKETCH - len(flat) + even)))
        return torch.cat([part.cpu().double() for part in parts]) / scale


def differ(first: float, second: float) -> bool:
    return not np.isclose(first, second, rtol=1e-4, atol=1e-7, equal_nan=True)


def refuse_carried_state(rehearsal: Rehearsal, rows: Sequence[int]) -> None:
    first, second = [rows[0]], [rows[-1]]
    after_itself, after_another = rehearsal.last_loss(second, second), rehearsal.last_loss(first, second)
    if differ(after_itself, after_another) and not differ(after_itself, rehearsal.last_loss(second, second)):
        raise PrivacyError(
            "`training_step` keeps something from one batch in an attribute and uses it on the next, which would "
            "carry private data past the noise. Compute the loss from the batch and the parameters alone."
        )


def refuse_batch_writes(rehearsal: Rehearsal, rows: Sequence[int]) -> None:
    """For runs that also make ordinary passes, where code may record what it skips on a batch of one."""
    first, second = rehearsal.state_after(rows[:2]), rehearsal.state_after(rows[-2:])
    for name, values in first.items():
        other = second.get(name, values)
        if values.shape == other.shape and not torch.allclose(values, other, equal_nan=True):
            raise PrivacyError(
                f"On a batch of several examples, `training_step` writes to `{name}`, so `log_raw_metrics=True` would "
                "record private data in the model. Stop updating it in training, or leave raw metrics off."
            )


def refuse_coupled_loss(rehearsal: Rehearsal, rows: Sequence[int], pad_alike: bool) -> None:
    """A loss that adds up over examples has g(a, c) + g(b, d) = g(a, d) + g(b, c), for any parts a to d of a batch.

    A weighted mean only rescales the four gradients, so the test is whether they are linearly dependent.
    With `pad_alike`, every batch also holds all four parts, so that a collate function pads them to one length.
    """
    width = 2 if len(rows) >= 8 else 1
    for seed in range(3 if len(rows) >= 4 else 0):
        chosen = random.Random(seed).sample(rows, 4 * width)
        a, b, c, d = (chosen[start : start + width] for start in range(0, 4 * width, width))
        batches = [left + right + (chosen if pad_alike else []) for left in (a, b) for right in (c, d)]
        try:
            sketches = torch.stack([rehearsal.sketch(batch, seed) for batch in batches])
        except PrivacyError:
            raise
        except Exception:  # a step that runs only on one example has nothing to couple
            return
        if not sketches.isfinite().all():
            continue
        largest, second, _, smallest = torch.linalg.svdvals(sketches)
        if smallest > max(rehearsal.mode.rounding * largest, 1e-3 * second):
            repeated = rehearsal.sketch(batches[0], seed, scale=0.7)
            # Unless it is all rounding, or randomness that we cannot repeat.
            if (repeated - sketches[0]).norm() < smallest / 20:
                raise PrivacyError(
                    "The loss couples examples: one example's gradient depends on the others in its batch, as with a "
                    "contrastive or Cox loss, mixup, or scaling by batch statistics. Private training runs each "
                    "example alone, where such a loss degenerates. Use a loss that is a sum or mean over examples, "
                    "such as Dice for each image or a squared norm, or make each dataset item hold all that its loss "
                    "needs, from one person only."
                )
