"""An item's term is learned. A user's term is worked out afresh from their history, and is never stored."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .examples import ROW_WIDTH, Rated
from .items import ItemSpace

# Every user teaches the shared weights, but few teach any one item. Scaling the shared weights' inputs down leaves
# nearly all of a user's clipped gradient to the items.
SHARED_SCALE = 0.1
# With this many ratings, an estimate is shrunk halfway to zero.
MEAN_PRIOR, SPREAD_PRIOR, TASTE_PRIOR = 3.0, 4.0, 10.0
USUAL_SPREAD = 1.4
HALF_POINT = 0.5  # The line between 7 and 8 of 10 lies this far below the least like.
# A split history leaves at least this many in each row, so up to here a row's length is the history's.
LONG_HISTORY = ROW_WIDTH // 2 - 1


class LikePrediction(NamedTuple):
    """The item's term plus the user's, the logit of a like, and how many of the user's ratings they rest on."""

    affinity: Tensor
    logit: Tensor
    history: Tensor


class LikeNetwork(nn.Module):
    """Predicts the `asked` ratings of a user from their `history`."""

    profiles: Tensor

    def __init__(self, items: ItemSpace, clicks: bool) -> None:
        super().__init__()
        self.clicks = clicks
        self.register_buffer("profiles", items.profiles, persistent=False)
        self.item = nn.Embedding(items.slots, 1)
        self.profile = nn.Linear(items.profiles.shape[1], 1, bias=False)
        self.baseline = nn.Linear(2, 1, bias=False)
        self.calibration = nn.Linear(6, 1, bias=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, asked: Rated, history: Rated) -> LikePrediction:
        asked_terms, asked_profiles = self._item_terms(asked)
        terms, profiles = (asked_terms, asked_profiles) if history is asked else self._item_terms(history)
        # [rows, asked, history]. No rating of the item in question is seen, so a label never enters its own example.
        known = ~history.margins.isnan()
        seen = (known[:, None, :] & (asked.slots[:, :, None] != history.slots[:, None, :])).to(terms.dtype)
        count = seen.sum(-1)
        activity = count.clamp(max=LONG_HISTORY).log1p() / 2 - 1
        constant = torch.ones_like(activity)
        baseline = _shared(self.baseline, constant, activity)

        # The user's term: how far their other ratings are above what those items usually get, shrunk towards zero.
        surprise, weight = self._surprise(history.margins.nan_to_num()[:, None], terms[:, None] + baseline[..., None])
        user = (seen * surprise).sum(-1) / ((seen * weight).sum(-1) + MEAN_PRIOR)
        affinity = asked_terms + baseline + user

        # The rest only adjusts the result. Its gradient would add to the norm, and teach the items little.
        rest, level = (surprise - weight * user[..., None]).detach(), affinity.detach()
        spread = (seen * (rest.abs() / USUAL_SPREAD - 1)).sum(-1) / (count + SPREAD_PRIOR)
        taste = (seen * rest * (asked_profiles @ profiles.mT)).sum(-1) / (count + TASTE_PRIOR)
        features = (constant, activity, spread, level / 2, level * spread, level * activity / 2)
        return LikePrediction(affinity, level + taste + _shared(self.calibration, *features), count)

    def _item_terms(self, rated: Rated) -> tuple[Tensor, Tensor]:
        profiles = nn.functional.embedding(rated.profiles, self.profiles)
        return (self.item(rated.slots) + SHARED_SCALE * self.profile(profiles)).squeeze(-1), profiles

    def _surprise(self, margins: Tensor, expected: Tensor) -> tuple[Tensor, Tensor | float]:
        """How much better than expected each rating was, and what it counts for."""
        if not self.clicks:
            return margins + HALF_POINT - expected, 1.0
        chance = expected.sigmoid()  # This is one Newton step on the logistic loss, in which even odds count as 1.
        return 4 * ((margins >= 0).to(chance.dtype) - chance), 4 * (chance * (1 - chance)).detach()


def _shared(layer: nn.Linear, *features: Tensor) -> Tensor:
    return SHARED_SCALE * layer(torch.stack(features, dim=-1)).squeeze(-1)
