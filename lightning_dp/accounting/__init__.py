"""What a run may spend, what it has spent, and the statement of both. No Lightning, and no tensors.

To check the guarantee, read `schedule` (the σ of each step), `run` (the ε of those steps), `planning` (where to stop)
and `ledger` (what was done).
"""

from lightning_dp.accounting.accountants import ACCOUNTANTS
from lightning_dp.accounting.budget import Budget, Phase
from lightning_dp.accounting.checkpoint import CHECKPOINT_KEY
from lightning_dp.accounting.ledger import Ledger, PrivacyReport
from lightning_dp.accounting.own_accountant import Accountant
from lightning_dp.accounting.plan import Plan
from lightning_dp.accounting.receipts import Receipt
from lightning_dp.accounting.schedule import Decay, Schedule
from lightning_dp.accounting.side_releases import Mean, Request

__all__ = [
    "ACCOUNTANTS",
    "CHECKPOINT_KEY",
    "Accountant",
    "Budget",
    "Decay",
    "Ledger",
    "Mean",
    "Phase",
    "Plan",
    "PrivacyReport",
    "Receipt",
    "Request",
    "Schedule",
]
