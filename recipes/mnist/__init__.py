"""Handwritten digits, the field's yardstick, and other small grey images."""

from .data import DigitData
from .model import DigitClassifier

__all__ = ["DigitClassifier", "DigitData"]
