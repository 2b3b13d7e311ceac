"""Looks for signs that the data was prepared in a way that ε does not cover, so that the statement can say so.

Neither is refused: a scaler may have been fitted on public data, and one window may be what is meant to be protected.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from lightning_dp.core import SecretRandom
from lightning_dp.data.population import Population
from lightning_dp.engine.trees import leaves_of
from lightning_dp.guards.no_trace.reach import is_users_kind

_PAIRS, _SERIES, _SHORTEST_OVERLAP = 9, 16, 5
# A fitted object is a setting, so it is looked for among the first few items of a container, and near the top.
_ITEMS, _DEPTH = 64, 6


def has_overlapping_windows(population: Population, random: SecretRandom) -> bool:
    """Whether most neighbouring rows hold one series, shifted.

    The pairs are drawn in secret, so one record moves the chance of either answer by about `_PAIRS`/N at most.
    """
    if population.starts is not None or population.size <= _PAIRS:
        return False
    votes = [0, 0]
    with contextlib.suppress(Exception):
        while max(votes) <= _PAIRS // 2:
            row = random.seed() % (population.size - 1)
            first, second = (leaves_of(population.rows.batch(np.array([own]))) for own in (row, row + 1))
            series = (zip(_series(a), _series(b), strict=False) for a, b in zip(first, second, strict=False))
            votes[any(_follows(a, b) or _follows(b, a) for a, b in itertools.chain(*series))] += 1
    return votes[True] > _PAIRS // 2


def _series(leaf: Any) -> Iterator[np.ndarray]:
    """A few lines along each axis that is long enough."""
    if type(leaf) is Tensor and not leaf.is_sparse and leaf.numel():
        for axis in (axis for axis, length in enumerate(leaf.shape) if length > _SHORTEST_OVERLAP):
            yield from leaf.detach().movedim(axis, -1).reshape(-1, leaf.shape[axis])[:_SERIES].double().cpu().numpy()


def _follows(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Whether `later` begins with the end of `earlier`. Few distinct values could match by chance."""
    for shift in np.flatnonzero(earlier[1 : len(earlier) // 2 + 1] == later[0])[:_SERIES] + 1:
        shared = earlier[shift:][: len(later)]
        if np.array_equal(shared, later[: len(shared)]) and len(np.unique(shared)) >= _SHORTEST_OVERLAP:
            return True
    return False


def fitted_transformer(roots: Iterable[Any], releases: Collection[list[float]] | None) -> str | None:
    """The class of one that these objects hold. It is known, as in scikit-learn, by attributes such as `mean_`."""
    waiting, seen = deque((root, 0) for root in roots), set()
    while waiting:
        value, depth = waiting.popleft()
        if id(value) in seen or depth > _DEPTH or isinstance(value, type | ModuleType | Tensor):
            continue
        seen.add(id(value))
        fields = vars(value) if type(value).__dictoffset__ and is_users_kind(type(value)) else {}
        is_fitted = hasattr(type(value), "transform") and any(name[-1] == "_" != name[0] for name in fields)
        if hasattr(type(value), "is_accounted"):  # Our own estimators say whether ε covers their fit.
            is_fitted = not value.is_accounted(releases)
        if is_fitted:
            return type(value).__name__
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        waiting += ((part, depth + 1) for part in (*fields.values(), *itertools.islice(items, _ITEMS)))
    return None
