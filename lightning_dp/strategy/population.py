"""Reads from the user's DataLoader who is trained on, and how to fetch them. Refuses what cannot be accounted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_dp.errors import PrivacyError
from lightning_dp.gradients import Examples
from lightning_dp.gradients.examples import flatten

_USE_A_PLAIN_LOADER = "Use `DataLoader(dataset, batch_size=...)` on a dataset with `__len__` and `__getitem__`."


@dataclass(frozen=True)
class Population:
    """The units that are sampled. Unit i is `dataset[indices[i]]`, or `dataset[i]` with no indices."""

    dataset: Any
    indices: np.ndarray | None
    size: int
    batch_size: int
    collate: Callable[[Any], Any]

    @classmethod
    def of(cls, loader: Any) -> "Population":
        if not isinstance(loader, data.DataLoader) or type(loader).__iter__ is not data.DataLoader.__iter__:
            raise PrivacyError(
                f"The train loader is a `{type(loader).__name__}`, which makes its own batches. Private training must "
                f"draw them by Poisson sampling. {_USE_A_PLAIN_LOADER}"
            )
        if isinstance(loader.dataset, data.IterableDataset):
            raise PrivacyError(f"An `IterableDataset` cannot be Poisson-sampled, so it has no ε. {_USE_A_PLAIN_LOADER}")
        batches = loader.batch_sampler
        if type(batches) is not data.BatchSampler:
            cause = "`batch_size=None`" if batches is None else f"the custom batch sampler `{type(batches).__name__}`"
            raise PrivacyError(
                f"The train loader has {cause}, which Poisson sampling would drop. {_USE_A_PLAIN_LOADER}"
            )
        dataset, (indices, size) = loader.dataset, _sampled_indices(batches.sampler)
        if size == 0:
            raise PrivacyError("The training set is empty.")
        while type(dataset) is data.Subset:
            subset = _index_array(dataset.indices)
            dataset, indices = dataset.dataset, subset[:size] if indices is None else subset[indices]
        if indices is not None:
            _refuse_repeats(indices, dataset)
        return cls(dataset, indices, size, batches.batch_size, loader.collate_fn)

    @property
    def is_in_tensors(self) -> bool:
        """Whether one indexing operation gives what collating the items would."""
        fetch = getattr(type(self.dataset), "__getitem__", None)
        plain = fetch is data.TensorDataset.__getitem__ and not hasattr(self.dataset, "__getitems__")
        return plain and self.collate is data.default_collate and all(_is_dense(t) for t in self.dataset.tensors)

    def examples(self, units: np.ndarray, pin_memory: bool = False) -> list[Examples]:
        """Each unit as the collate function prepares it alone, since collating together can mix examples."""
        if not len(units):
            return []
        if self.is_in_tensors:
            rows = torch.from_numpy(self._rows(units))
            return [Examples.from_rows([_take(t, rows, pin_memory) for t in self.dataset.tensors], len(units))]
        items = self._items(units)
        if not isinstance(items, list) or len(items) != len(units):  # `__getitems__` made a batch of its own
            return Examples.group(self.batch(units[row : row + 1]) for row in range(len(units)))
        if self.collate is data.default_collate and (stacked := _stack_rows(items)):
            return [stacked]
        return Examples.group(self.collate([item]) for item in items)

    def batch(self, units: np.ndarray) -> Any:
        """An ordinary batch. Never used for a private gradient, unless it holds one unit."""
        return self.collate(self._items(units))

    def _rows(self, units: np.ndarray) -> np.ndarray:
        return units if self.indices is None else self.indices[units]

    def _items(self, units: np.ndarray) -> Any:
        rows = self._rows(units).tolist()
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return fetch_many(rows) if fetch_many else [self.dataset[row] for row in rows]


def _sampled_indices(sampler: Any) -> tuple[np.ndarray | None, int]:
    kind = type(sampler)
    if kind is data.SequentialSampler:
        return None, len(sampler.data_source)
    if kind is data.RandomSampler and not sampler.replacement and sampler.num_samples == len(sampler.data_source):
        return None, len(sampler.data_source)
    if kind is data.SubsetRandomSampler or isinstance(sampler, list | tuple | range | np.ndarray | Tensor):
        indices = _index_array(getattr(sampler, "indices", None) if kind is data.SubsetRandomSampler else sampler)
        return indices, len(indices)
    raise PrivacyError(
        f"The train loader's sampler is a `{kind.__name__}` that does not draw each example equally often, and Poisson "
        "sampling would drop it. Remove it. To train on part of the data, use `Subset`; to rebalance classes, weight "
        "the loss, as in `CrossEntropyLoss(weight=...)`; for shorter epochs, set `limit_train_batches`."
    )


def _index_array(indices: Any) -> np.ndarray:
    array = indices.cpu().numpy() if isinstance(indices, Tensor) else np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise PrivacyError("The indices of a training subset must be a flat list of whole numbers.")
    return array.astype(np.int64)


def _refuse_repeats(indices: np.ndarray, dataset: Any) -> None:
    if indices.min() < 0:
        indices[indices < 0] += len(dataset)
    if len(np.unique(indices)) < len(indices):
        raise PrivacyError(
            "The training subset lists an example more than once, which would multiply its influence beyond what ε "
            "states. List each once; to rebalance classes, weight the loss instead."
        )


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _take(tensor: Tensor, rows: Tensor, pin_memory: bool) -> Tensor:
    if not tensor.is_cpu:
        return tensor.detach().index_select(
            0, (rows.pin_memory() if tensor.is_cuda else rows).to(tensor.device, non_blocking=True)
        )
    taken = torch.empty(len(rows), *tensor.shape[1:], dtype=tensor.dtype, pin_memory=pin_memory)
    return torch.index_select(tensor.detach(), 0, rows, out=taken)


def _stack_rows(items: Sequence[Any]) -> Examples | None:
    """The default collate function only stacks, so alike items can go through it together."""
    outlines = set()
    for item in items:
        leaves: list[Any] = []
        structure = flatten(item, leaves)
        kinds = tuple((type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves)
        outlines.add((structure, kinds))
    if len(outlines) > 1 or not all(
        _is_dense(v) or isinstance(v, int | float | np.ndarray | np.number) for v in leaves
    ):
        return None
    return Examples.from_rows(data.default_collate(list(items)), len(items))
