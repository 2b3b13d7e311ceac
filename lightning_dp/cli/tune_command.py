"""The arguments of `lightning-dp tune`."""

import argparse
from pathlib import Path

from lightning_dp.cli import arguments, catalogue
from lightning_dp.cli.output import require_room

USAGE = """%(prog)s NAME|FILE.yaml [--data.path P] [--epsilon E] [--tolerance T] [--metric NAME]
                         [--mode max|min] [--seeds N] [--ledger PATH] --out DIR [--any.config.key VALUE ...]"""
EPILOG = """It writes best.yaml, tune.json and report.html. The same command resumes a search. The trials' ε
add up, and no ε covers the baseline or the selection, so it is best run on public or proxy data."""
_ROOM_FOR_TRIALS = 8  # a search logs a few dozen runs, and writes one report


def add_command(commands: arguments.Commands) -> None:
    command = commands.add_parser(
        "tune", help="find the clip norm, ε and learning rate", usage=USAGE, epilog=EPILOG, allow_abbrev=False
    )
    command.set_defaults(command=_tune)
    arguments.add_recipe(command)
    add, positive = command.add_argument, arguments.above_zero
    add("--epsilon", type=positive, metavar="E", help="tune at this ε; default: the smallest within the tolerance")
    add("--tolerance", type=positive, default=0.02, metavar="T", help="the loss allowed against the baseline (0.02)")
    add("--metric", metavar="NAME", help="the validation figure to tune for; default: AUROC, accuracy or loss")
    add("--mode", choices=("max", "min"), help="whether more or less of it is better; default: by its name")
    add("--seeds", type=int, metavar="N", help="runs in each mean; default: 3, or 2 on synthetic data")
    arguments.add_ledger(command)
    add("--out", type=Path, metavar="DIR", required=True, help="where to write")


def _tune(args: argparse.Namespace) -> None:
    config = catalogue.find_config(args.recipe)
    arguments.require_extra("tune")
    require_room("--out", args.out, files=_ROOM_FOR_TRIALS)
    from lightning_dp.cli.tune_recipe import tune_recipe

    tune_recipe(config, arguments.overrides(args), args)
