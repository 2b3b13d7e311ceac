"""Joins the core, the engine and the guards into a training run. No Lightning."""
