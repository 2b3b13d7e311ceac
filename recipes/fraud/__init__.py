"""Rare positives, such as fraudulent payments, in any table."""

from .data import PaymentData
from .model import FraudDetector

__all__ = ["FraudDetector", "PaymentData"]
