"""The `lightning-dp` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

from lightning_dp.cli.commands import main

__all__ = ["main"]
