"""The units that a private metric is measured on: each once, in exactly one process."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import default_collate

from lightning_dp._compat import lightning_internals
from lightning_dp.core import SecretRandom
from lightning_dp.data.loader import PoissonLoader
from lightning_dp.engine import Examples
from lightning_dp.engine.engine import Group
from lightning_dp.engine.units import SpreadUnit, Units
from lightning_dp.errors import PrivacyError
from lightning_dp.strategy.agreement import refuse_disagreement

# A custom collate function suggests rows of many lengths. Among more of them, more are alike and can run together.
_BATCHES_TO_SORT = 8


def held_out_loader(trainer: Trainer, given: Any = None) -> PoissonLoader:
    """The loader given, or else the fit's validation loader. Every process must call this."""
    strategy: Any = trainer.strategy
    original = _validation_loader(trainer) if given is None else given
    try:
        loader = PoissonLoader(original, strategy)
        if trainer.world_size > 1:
            refuse_disagreement(trainer, strategy.policy(trainer), loader)
    except PrivacyError as error:
        raise PrivacyError(f"`PrivateMetric` needs of its data what private training does. {error}") from error
    trained = getattr(trainer.train_dataloader, "poisson", loader).population
    if trained.starts is not None and loader.population.starts is None:
        raise PrivacyError(
            f"ε is stated for each {trained.unit}, but `PrivateMetric` would protect its data row by row. "
            "Wrap the validation set in `PrivacyUnits` too."
        )
    return loader


def every_row(loader: PoissonLoader, random: SecretRandom, physical_size: int | None) -> Iterator[Examples]:
    """This process's rows, each as (the number of rows in its unit, its batch of one)."""
    limit, population = physical_size or loader.rows_in_a_batch, loader.population
    fetched = limit if population.rows.collate is default_collate else _BATCHES_TO_SORT * limit
    for batch in loader.every_unit(random, fetched):
        parts = [rows for group in batch.groups for rows in _with_unit_sizes(group)]
        if len(parts) > 1 and population.starts is not None:  # rows that are alike run together, whoever's they are
            parts = Examples.group(rows.alone(row) for rows in parts for row in range(rows.size))
        for rows in parts:
            starts = range(0, rows.size, limit)
            yield from (rows.select(range(rows.size)[i : i + limit]) for i in starts) if len(starts) > 1 else [rows]


def _with_unit_sizes(group: Group) -> Iterator[Examples]:
    if isinstance(group, Units):
        sizes = torch.as_tensor(group.sizes)
        parts = [(group.rows, sizes.repeat_interleave(sizes))]
    elif isinstance(group, SpreadUnit):
        size = sum(rows.size for rows in group.parts)
        parts = [(rows, torch.full((rows.size,), size)) for rows in group.parts]
    else:
        parts = [(group, torch.ones(group.size, dtype=torch.long))]
    for rows, sizes in parts:
        yield Examples((tuple, None, (None, rows.structure)), (sizes, *rows.columns), rows.size)


def _validation_loader(trainer: Trainer) -> Any:
    loaders = lightning_internals.validation_loaders_as_given(trainer)
    if len(loaders) != 1:
        raise PrivacyError(
            f"`PrivateMetric` needs one validation loader, and the fit has {len(loaders)}. Pass it the one to measure "
            'as `data=loader`, or measure the training data with `data="training"`.'
        )
    return loaders[0]
