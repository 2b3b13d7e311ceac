"""The `lightning-dp` command. Only `run` and `predict` import torch, so everything else answers at once."""

from lightning_dp.cli.commands import main

__all__ = ["main"]
