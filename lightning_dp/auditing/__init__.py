"""A one-run privacy audit: plant canaries, train, guess which were there, and bound ε from below."""

from lightning_dp.auditing.result import AuditResult
from lightning_dp.auditing.run import audit

__all__ = ["AuditResult", "audit"]
