"""Arguments that several commands take. Nothing heavy is imported here, so that `--help` answers at once."""

import argparse
import importlib.util
import math
from pathlib import Path
from typing import TypeAlias

from lightning_dp.cli.privacy_options import PrivacyOptions
from lightning_dp.cli.usage_errors import UsageError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

RECIPES_EXTRA = ("jsonargparse", "docstring_parser", "typeshed_client", "PIL", "timm", "torchvision")


def add_recipe(command: argparse.ArgumentParser) -> None:
    """The command then accepts any key of the config too. `overrides` collects them."""
    command.set_defaults(takes_overrides=True)
    command.add_argument("recipe", metavar="NAME|FILE.yaml", help="a name from `lightning-dp list`, or a config file")
    command.add_argument(
        "--data.path", dest="data_path", metavar="P", help="your data; without it, the data is synthetic"
    )


def overrides(args: argparse.Namespace) -> list[str]:
    return [*args.unknown, *([] if args.data_path is None else [f"--data.path={args.data_path}"])]


def add_privacy_options(command: argparse.ArgumentParser) -> None:
    privacy = command.add_mutually_exclusive_group()
    privacy.add_argument("--epsilon", type=above_zero, metavar="E", help="the privacy budget")
    privacy.add_argument(
        "--noise-multiplier", type=at_least_zero, metavar="S", help="fix the noise, drop the budget and report the cost"
    )
    privacy.add_argument("--no-privacy", action="store_true", help="train an ordinary baseline, with no guarantee")
    add_ledger(command)


def privacy_options(args: argparse.Namespace) -> PrivacyOptions:
    return PrivacyOptions(args.epsilon, args.noise_multiplier, args.no_privacy, args.ledger)


def add_ledger(command: argparse.ArgumentParser) -> None:
    command.add_argument("--ledger", type=Path, metavar="PATH", help="charge the dataset's ledger in this file")


def require_extra(command: str) -> None:
    if missing := ", ".join(name for name in RECIPES_EXTRA if importlib.util.find_spec(name) is None):
        raise UsageError(f'`{command}` needs {missing}. Install the extra: pip install "lightning-dp[recipes]"')


def at_least_zero(text: str) -> float:
    if not 0 <= (number := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number, at least 0, but is {text!r}")
    return number


def above_zero(text: str) -> float:
    if not 0 < (number := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number above 0, but is {text!r}")
    return number


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
