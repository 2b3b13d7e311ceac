"""Per-example gradients and their clipped sum. Needs torch only."""

from lightning_dp.gradients.batch_norm import fix_model
from lightning_dp.gradients.clipping import ClippedSum
from lightning_dp.gradients.engine import Engine
from lightning_dp.gradients.examples import Examples
from lightning_dp.gradients.rules import register_rule

__all__ = ["ClippedSum", "Engine", "Examples", "fix_model", "register_rule"]
