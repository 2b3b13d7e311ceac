"""Whether a user will like an item, from their other ratings."""

from .data import RatingsData
from .model import Recommender

__all__ = ["RatingsData", "Recommender"]
