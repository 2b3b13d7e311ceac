"""`lightning-dp ledger`: show a dataset's budget, or start one."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_dp.cli.arguments import Commands, above_zero, at_least_zero
from lightning_dp.cli.usage_errors import UsageError
from lightning_dp.files import json_text
from lightning_dp.text import table

if TYPE_CHECKING:
    from lightning_dp.accounting.dataset_ledger import LedgerStatement


def add_command(commands: Commands) -> None:
    command = commands.add_parser("ledger", help="show what a dataset's budget was spent on, or start a budget")
    command.set_defaults(command=_ledger)
    command.add_argument("path", metavar="PATH", type=Path, help="the ledger's file")
    command.add_argument("--json", action="store_true", help="write JSON")
    new = command.add_argument_group("starting a ledger")
    new.add_argument("--create", action="store_true", help="write a new ledger; an existing file is never replaced")
    new.add_argument("--epsilon", type=above_zero, metavar="E", help="the total ε of all releases")
    new.add_argument("--delta", type=at_least_zero, metavar="D", help="the total δ of all releases; default: 1e-4")


def _ledger(args: argparse.Namespace) -> None:
    from lightning_dp.accounting.dataset_ledger import DEFAULT_DELTA, DatasetLedger

    if args.create:
        if args.epsilon is None:
            raise UsageError("--create needs the dataset's total budget. Add --epsilon E.")
        DatasetLedger.create(args.path, args.epsilon, DEFAULT_DELTA if args.delta is None else args.delta)
    elif args.epsilon is not None or args.delta is not None:
        raise UsageError("--epsilon and --delta set the total of a new ledger, which never changes. Add --create.")
    statement = DatasetLedger(args.path).statement()
    print(_as_json(statement) if args.json else _as_table(statement))


def _as_json(statement: "LedgerStatement") -> str:
    sums = {name: getattr(statement, name)._asdict() for name in ("total", "spent", "balance")}
    entries = [vars(entry) for entry in statement.entries]
    return json_text(sums | {"unit": statement.unit, "entries": entries})


def _as_table(statement: "LedgerStatement") -> str:
    rows = [["", "", "ε", "δ", f"for each {statement.unit}" if statement.unit else ""]]
    for entry in statement.entries:
        rows.append([entry.time, entry.kind, f"{entry.epsilon:g}", f"{entry.delta:g}", entry.description])
    for name in ("spent", "total", "balance"):
        rows.append([name.capitalize(), "", *(f"{value:g}" for value in getattr(statement, name)), ""])
    return table(rows, text_columns=5)
