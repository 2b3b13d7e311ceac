"""Watches the Python values that a step reads, so that a recording of the step is never replayed stale."""
