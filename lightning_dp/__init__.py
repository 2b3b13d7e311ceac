"""Differentially private training for PyTorch Lightning."""

import importlib
from typing import Any

# Each name is imported on first use, so that it loads torch only if it needs it.
_HOMES = {
    "AdaptiveClipping": "callbacks",
    "AugmentationMultiplicity": "callbacks",
    "AutomaticClipping": "callbacks",
    "DPAdam": "mechanism.adam",
    "DPStrategy": "strategy",
    "DatasetLedger": "accounting.dataset_ledger",
    "DistributedDPStrategy": "strategy",
    "GradientDiagnostics": "callbacks.gradient_diagnostics",
    "InitialClipNorm": "callbacks",
    "LayerNoise": "callbacks",
    "LearningRate": "tuning.learning_rate",
    "NoiseDecay": "callbacks",
    "PerSampleGradients": "callbacks",
    "Phase": "accounting",
    "PrivacyBudget": "callbacks",
    "PrivacyError": "errors",
    "PrivacyReport": "accounting",
    "PrivacyUnits": "strategy",
    "PrivateMetric": "summaries.metrics.callback",
    "Tuning": "tuning.sweep",
    "audit": "tuning.auditing",
    "fix_model": "gradients",
    "is_private": "strategy",
    "plan": "tuning.planner",
    "plan_summary": "summaries.planning",
    "private_count": "summaries.statistics",
    "private_average": "summaries.statistics",
    "private_mean": "strategy",
    "private_sum": "summaries.statistics",
    "private_whitening": "strategy.whitening",
    "register_rule": "gradients",
    "summary_report": "summaries.reports",
    "tune": "tuning.sweep",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
