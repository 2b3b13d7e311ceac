"""Keeps training data out of the model, logs and checkpoints, and checks a step before anything is charged."""
