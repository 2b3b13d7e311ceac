"""Per-example gradients and their clipped sum. Needs torch only."""

from lightning_dp.engine.batch_norm import fix_model
from lightning_dp.engine.clipping import ClippedSum
from lightning_dp.engine.engine import Engine
from lightning_dp.engine.examples import Examples
from lightning_dp.engine.rules import register_rule

__all__ = ["ClippedSum", "Engine", "Examples", "fix_model", "register_rule"]
