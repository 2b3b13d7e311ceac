"""Referable diabetic retinopathy from fundus photographs."""

from .data import FundusData
from .images import load_image
from .model import RetinopathyClassifier

__all__ = ["FundusData", "RetinopathyClassifier", "load_image"]
