"""Lays ratings out as padded rows, each of which belongs to one user."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_dp import PrivacyUnits

from .items import ItemSpace
from .ratings import Ratings
from .scale import Scale

ROW_WIDTH = 32
MAX_HISTORY = 1024
QUESTION_BATCH = 128


class Rated(NamedTuple):
    """Ratings as [rows, width] tensors. A margin is NaN for padding, and for a rating that is not known."""

    slots: Tensor
    profiles: Tensor
    margins: Tensor


class Questions(NamedTuple):
    """Ratings to predict, their positions in the file (-1 for padding), and the histories of the same users."""

    asked: Rated
    positions: Tensor
    history: Rated


@dataclass(frozen=True)
class RatingArrays:
    """A file's ratings as numbers. Users are numbered in sorted order, so the order of the file does not matter."""

    users: np.ndarray
    places: np.ndarray
    margins: np.ndarray

    @classmethod
    def of(cls, ratings: Ratings, items: ItemSpace, scale: Scale) -> "RatingArrays":
        users, _ = pd.factorize(ratings.people.categories, sort=True)
        places = items.locate(ratings.items.categories)
        return cls(users[ratings.people.codes], places[ratings.items.codes], scale.margins(ratings.values))

    def rated(self, positions: np.ndarray) -> Rated:
        places, margins = self.places[positions], self.margins[positions]
        places[positions < 0], margins[positions < 0] = 0, np.nan
        return Rated(*map(torch.from_numpy, (places[..., 0], places[..., 1], margins)))

    def rows(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Deal each user's chosen ratings evenly into rows: their positions, padded with -1, and each row's user."""
        order = self._by_user(chosen)
        users, starts, counts = np.unique(self.users[order], return_index=True, return_counts=True)
        heights = -(-counts // ROW_WIDTH)
        rank = np.arange(len(order)) - starts.repeat(counts)
        column, row = np.divmod(rank, heights.repeat(counts))
        positions = np.full((heights.sum(), ROW_WIDTH), -1)
        positions[(heights.cumsum() - heights).repeat(counts) + row, column] = order
        return positions, users.repeat(heights)

    def questions(self, asked: np.ndarray, known: np.ndarray, processes: int = 1, by_user: bool = False) -> DataLoader:
        """Batches of `Questions` on the `asked` ratings, with histories made of the `known` ones."""
        positions, users = self.rows(asked)
        order = self._by_user(known)
        starts, ends = (np.searchsorted(self.users[order], users, side) for side in ("left", "right"))
        # Evenly spaced through a history that is too long, so that the work grows in line with the ratings.
        histories = [order[a : b : max(1, -(-(b - a) // MAX_HISTORY))] for a, b in zip(starts, ends, strict=True)]
        pairs = sorted(zip(positions, histories, strict=True), key=lambda pair: len(pair[1]))
        if by_user:
            units = PrivacyUnits(pairs, [int(self.users[row[0]]) for row, _ in pairs], name="user")
            return DataLoader(units, batch_size=QUESTION_BATCH, collate_fn=self._collate)
        # Left uneven, the distributed sampler would fill up with rows that then count twice.
        pairs += [(np.full(ROW_WIDTH, -1), order[:0])] * (-len(pairs) % processes)
        return DataLoader(pairs, batch_size=QUESTION_BATCH, collate_fn=self._collate)  # type: ignore[arg-type]

    def _collate(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Questions:
        asked = np.stack([positions for positions, _ in pairs])
        history = pad_sequence([torch.tensor([*known.tolist(), -1]) for _, known in pairs], True, -1)
        return Questions(self.rated(asked), torch.from_numpy(asked), self.rated(history.numpy()))

    def _by_user(self, chosen: np.ndarray) -> np.ndarray:
        positions = np.flatnonzero(chosen)
        return positions[np.lexsort((self.places[positions, 0], self.users[positions]))]
