"""Books a release before training, and keeps its value for a resume."""

from collections.abc import Callable, Sequence

from lightning.pytorch import Trainer

from lightning_dp import provenance
from lightning_dp._compat import lightning_internals
from lightning_dp.accounting import Receipt
from lightning_dp.accounting.side_releases import MEAN
from lightning_dp.core import SecretRandom
from lightning_dp.errors import PrivacyError, require_number
from lightning_dp.strategy.base import PrivateStrategy


def released_once(
    trainer: Trainer,
    name: str,
    shape: Sequence[int],
    terms: str,
    budget_share: float,
    release: Callable[[Receipt, SecretRandom], list[float]],
    purpose: str = MEAN,
) -> list[float]:
    """Book `release` as one Gaussian release and make it, unless the run has it already.

    A stored value is known by the call's place among such calls, `shape`, `terms` and the share. These go into
    checkpoints, so they must be public: `shape` begins with the number of units, never that of their rows.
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
    call = f"{place}: {list(shape)}, {terms}, {budget_share}"
    record, settings = strategy.record, strategy.settings
    if call not in record.means:
        if strategy.fit is not None:
            raise PrivacyError(f"`{name}` was called after σ was fixed. Call it in `setup` or `on_fit_start`.")
        books = strategy.books_for_mean(trainer, shape[0])
        if call not in record.means:  # The journal may have had it.
            receipt = books.book_mean(budget_share, shape[0], purpose)
            value = release(receipt, settings.random("mean", len(record.ledger.means)))
            # The first process's draw is the release. The others' are never seen.
            record.means[call], record.ledger = strategy.broadcast((value, record.ledger))
            books.write_down()
            if record.ledger.steps and not in_hook and strategy.lightning_module is not None:
                provenance.note_later_release(strategy.lightning_module, record.ledger)
    return record.means[call]
