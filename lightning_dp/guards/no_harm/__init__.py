"""Advances the model's own state in a pass on made-up input."""
