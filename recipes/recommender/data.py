"""The data module: a file of ratings, or synthetic ones, with the user as the privacy unit."""

import math
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import PrivacyUnits, is_private
from lightning_dp.tables import UnitCase, plain_id

from ..base import RecipeData
from ..errors import RecipeError, require
from ..folders import find_one
from ..splits import is_held_out
from . import catalogue as catalogues
from .examples import RatingArrays
from .items import ItemSpace
from .model import Recommender
from .ratings import Columns, Ratings, find_ratings, read_ratings
from .scale import Scale
from .synthetic import synthetic_ratings

MAX_BATCH = 16384  # At the same ε, larger batches need less noise in all.
MAX_ROWS_PER_USER = 64


class RatingsData(RecipeData):
    """Ratings or clicks, of which a random part is held out. A user's other ratings are their history.

    Args:
        path: A ratings file, or its folder. Without one, the ratings are synthetic.
        catalogue: A public list of items. By default, the one in a MovieTweetings or MovieLens folder given as `path`.
        scale: The highest rating, or 1 for clicks. Needed unless the format fixes it.
        like_threshold: The lowest rating that is a like. By default 80% of the scale.
        user_column: The name of a CSV's column, if it is not a usual one.
        item_column: Likewise.
        feedback_column: Likewise, for the ratings or clicks.
        unit: What ε protects. Only `user` is sound here.
        hash_buckets: The number of slots for items that no catalogue lists.
        batch_size: Users in a batch, for each process. By default all users, in equal steps of at most 16,384.
        test_fraction: The share of ratings to test on.
        validation_fraction: The share of the other ratings to hold out for tuning.
        split_key: Any text. Another key gives another split.
        synthetic_size: The number of synthetic users.
        unit_case: `ignore` or `keep`, where two users' ids differ only in letter case.
    """

    tests_on_protected_units = True

    def __init__(
        self,
        path: str | None = None,
        catalogue: str | None = None,
        scale: float | None = None,
        like_threshold: float | None = None,
        user_column: str | None = None,
        item_column: str | None = None,
        feedback_column: str | None = None,
        unit: str = "user",
        hash_buckets: int = 2**19,
        batch_size: int | None = None,
        test_fraction: float = 0.1,
        validation_fraction: float = 0.0,
        split_key: str = "recommender",
        synthetic_size: int = 5000,
        unit_case: UnitCase = None,
    ) -> None:
        super().__init__(path, batch_size, test_fraction, validation_fraction, synthetic_size)
        if unit == "row":
            raise RecipeError(
                "`data.unit` cannot be `row`: a rating enters all its user's other examples as their history, so an ε "
                "for each row would not hold. Leave the unit as `user`."
            )
        require(unit == "user", "data.unit", unit, "`user`")
        require(catalogue != "", "data.catalogue", catalogue, "a file")
        require(scale is None or 1 <= scale <= 100, "data.scale", scale, "from 1 to 100")
        require(path is not None or scale in (None, 10), "data.scale", scale, "10 for synthetic ratings")
        require(1 <= hash_buckets <= 2**26, "data.hash_buckets", hash_buckets, "from 1 to 67,108,864")
        self.columns = Columns(user_column, item_column, feedback_column, unit_case)

        listing = Path(catalogue).expanduser() if catalogue else None
        if self.path is None:
            ratings = synthetic_ratings(synthetic_size)
        else:
            ratings = read_ratings(find_ratings(self.path), self.columns, scale)
            # Only beside a published set. Anyone else's list of items may be private, until they name it as public.
            if listing is None and self.path.is_dir() and ratings.published_as:
                listing = find_one(self.path, "catalogue", lambda file: file.name.casefold() in catalogues.FILE_NAMES)
        self.catalogue = listing
        self.scale = Scale.up_to(ratings.top, like_threshold)
        in_range = 0 < self.scale.threshold <= ratings.top
        require(in_range, "data.like_threshold", like_threshold, f"above 0 and at most {ratings.top:g}")
        entries = catalogues.read_public_catalogue(listing, ratings, self.columns) if listing else {}
        self.items = ItemSpace.of(entries, hash_buckets)
        self.examples = RatingArrays.of(ratings, self.items, self.scale)

        self.in_test = _held_out(ratings, test_fraction, f"{split_key}/test")
        self.in_validation = _held_out(ratings, validation_fraction, f"{split_key}/validation") & ~self.in_test
        self.in_training = ~(self.in_test | self.in_validation)
        self.users = len(np.unique(self.examples.users[self.in_training]))
        if not self.users:
            raise RecipeError("No rating is left to train on. Give more ratings, or hold out smaller fractions.")

    def setup(self, stage: str) -> None:
        if self.trainer and isinstance(model := self.trainer.lightning_module, Recommender):
            model.adopt(self.items, self.scale, self.columns)
        if stage == "fit":
            items = f"{self.catalogue} is taken as public" if self.catalogue else "Item ids are hashed"
            rank_zero_info(f"A like is {self.scale}. {items}.")

    def train_dataloader(self) -> DataLoader:
        steps = math.ceil(self.users / MAX_BATCH)
        batch_size = self.batch_size or math.ceil(self.users / steps / self.trainer.world_size)
        positions, users = self.examples.rows(self.in_training)
        # Either way the gradient is the mean over users of the sum over their ratings. A private strategy averages a
        # user's rows, which their number undoes, and divides by the batch size itself.
        weights = np.bincount(users)[users] if is_private(self.trainer) else np.full(len(users), 1 / batch_size)
        rows = TensorDataset(*self.examples.rated(positions), torch.tensor(weights, dtype=torch.float32))
        units = PrivacyUnits(rows, users, name="user", max_rows_per_unit=MAX_ROWS_PER_USER)
        return DataLoader(units, batch_size=batch_size, shuffle=True)

    def evaluation_loaders(self, split: str) -> list[DataLoader]:
        asked = self.in_validation if split == "validation" else self.in_test
        if not asked.any():
            return []
        if self.trainer and split == "validation" and self.trainer.lightning_module.validates_privately:
            return [self.examples.questions(asked, self.in_training, by_user=True)]
        return [self.examples.questions(asked, self.in_training, self.trainer.world_size if self.trainer else 1)]


def _held_out(ratings: Ratings, fraction: float, key: str) -> np.ndarray:
    """By user and item together, so that a repeated rating is never on both sides."""
    if not fraction:
        return np.zeros(len(ratings.values), bool)
    users = np.asarray(ratings.people)
    items = np.asarray(ratings.items.categories.map(plain_id), object)[ratings.items.codes]
    sides = (is_held_out(f"{user}\n{item}", fraction, key) for user, item in zip(users, items, strict=True))
    return np.fromiter(sides, bool)
