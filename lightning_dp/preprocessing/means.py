"""`private_mean`, and the booking that every release before training shares."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_dp._compat import lightning_internals
from lightning_dp.accounting import Receipt
from lightning_dp.core import SecretRandom, release_mean
from lightning_dp.errors import PrivacyError, require_number
from lightning_dp.strategy.base import PrivateStrategy


def private_mean(trainer: Trainer, values: Any, bound: float, budget_share: float) -> Tensor:
    """A noised mean for preprocessing, charged to the same ε as training.

    Call it before step 1. From a `setup` or `on_fit_start` hook, a resume returns the stored value and spends nothing.

    Args:
        trainer: Its strategy must be private.
        values: One vector for each unit, along the first axis. One that is not finite counts as zero.
        bound: Longer vectors are scaled down to this length. Choose it without looking at the data.
        budget_share: The share of the budget, in the sense of `AdaptiveClipping`: training noise grows by about
            1/√(1 − share). With no `PrivacyBudget`, the mean's noise multiplier is the strategy's σ/√share.

    Returns:
        The noised mean, in the shape of one vector.

    Example:
        ```python
        def setup(self, stage):
            self.centre = private_mean(self.trainer, features, bound=10.0, budget_share=0.05)
        ```
    """
    bound = require_number("bound", bound, above=0)
    rows = as_rows(values)
    mean = released_once(
        trainer, "private_mean", rows, str(bound), budget_share, functools.partial(release_mean, rows, bound)
    )
    return mean.view(rows.shape[1:])


def released_once(
    trainer: Trainer,
    name: str,
    rows: Tensor,
    terms: str,
    budget_share: float,
    release: Callable[[Receipt, SecretRandom], Tensor],
) -> Tensor:
    """Book `release` as one Gaussian release and make it, unless the run has it already. Returns it flat.

    A stored value is known by the call's place among such calls, the shape of `rows`, `terms` and the share.
    """
    strategy = trainer.strategy
    if not isinstance(strategy, PrivateStrategy):
        raise PrivacyError(f"`{name}` books its cost in a ledger. Write `Trainer(strategy=DPStrategy(), ...)`.")
    budget_share = require_number("budget_share", budget_share, above=0, below=1)

    in_hook = lightning_internals.is_running(trainer)
    is_restored = strategy.fit is not None or (in_hook and strategy.mean_calls[in_hook])
    if not is_restored and (path := lightning_internals.checkpoint_to_restore(trainer)):
        strategy.restore_record(strategy.load_checkpoint(path, lightning_internals.loads_weights_only()))
    strategy.mean_calls[in_hook] += 1
    place = f"{'hook' if in_hook else 'direct'} {strategy.mean_calls[in_hook]}"
    call = f"{place}: {list(rows.shape)}, {terms}, {budget_share}"
    record, settings = strategy.record, strategy.settings
    if call not in record.means:
        if strategy.fit is not None:
            raise PrivacyError(f"`{name}` was called after σ was fixed. Call it in `setup` or `on_fit_start`.")
        books = strategy.books_for_mean(trainer, len(rows))
        if call not in record.means:  # The journal may have had it.
            receipt = books.book_mean(budget_share, len(rows))
            value = release(receipt, settings.random("mean", len(record.ledger.means)))
            # The first process's draw is the release. The others' are never seen.
            record.means[call], record.ledger = strategy.broadcast((value.flatten().tolist(), record.ledger))
            books.write_down()
    dtype = rows.dtype if rows.is_floating_point() else torch.get_default_dtype()
    return torch.tensor(record.means[call], dtype=dtype, device=rows.device)


def as_rows(values: Any) -> Tensor:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # their messages could quote data
        is_list_of_tensors = isinstance(values, list | tuple) and all(isinstance(row, Tensor) for row in values)
        rows = torch.stack(values) if is_list_of_tensors else torch.as_tensor(values)
        if rows.dim() and rows.numel() and not rows.is_complex():
            return rows
    raise PrivacyError("`values` must hold one real vector for each unit, along its first axis.")
