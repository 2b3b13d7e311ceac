"""Keeps training data out of Lightning's logs, hooks and saved hyperparameters."""
