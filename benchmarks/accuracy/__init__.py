"""Accuracy against ε for every recipe, beside Opacus. Run it as `python -m benchmarks.accuracy`."""
