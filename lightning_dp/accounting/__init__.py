"""What a run may spend, what it has spent, and the statement of both. No Lightning, and no tensors.

To check the guarantee, read `schedule` (the σ of each step), `run` (the ε of those steps), `plan` (where to stop)
and `ledger` (what was done).
"""

from lightning_dp.accounting.accountants import ACCOUNTANTS
from lightning_dp.accounting.budget import Budget
from lightning_dp.accounting.checkpoint import CHECKPOINT_KEY
from lightning_dp.accounting.ledger import Ledger, Mean
from lightning_dp.accounting.plan import Plan
from lightning_dp.accounting.report import PrivacyReport
from lightning_dp.accounting.schedule import Decay, Schedule

__all__ = ["ACCOUNTANTS", "CHECKPOINT_KEY", "Budget", "Decay", "Ledger", "Mean", "Plan", "PrivacyReport", "Schedule"]
