"""Classes of texts, such as reviews or notes, from a Hugging Face model."""

from .data import TextData
from .model import TextClassifier

__all__ = ["TextClassifier", "TextData"]
