"""Made-up ratings out of 10: a few popular items, a few heavy users, and long tails of both."""

import numpy as np
import pandas as pd

from .ratings import Ratings

ITEMS = 1000


def synthetic_ratings(users: int) -> Ratings:
    random = np.random.default_rng(0)
    popularity = 1 / (np.arange(ITEMS) + 10)
    user = np.arange(users).repeat(random.lognormal(1.6, 1.0, users).astype(int) + 1)
    item = random.choice(ITEMS, len(user), p=popularity / popularity.sum())
    generosity, quality = random.normal(0, 0.9, users), random.normal(0, 1.0, ITEMS)
    values = random.normal(7.3 + generosity[user] + quality[item], 1.2).round().clip(0, 10)
    ids = pd.Categorical(user.astype(str))
    return Ratings(ids, ids, pd.Categorical(item.astype(str)), values, top=10.0)
