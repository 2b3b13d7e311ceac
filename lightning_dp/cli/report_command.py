"""`lightning-dp report`: one HTML page for the folder of a run, a sweep or an audit."""

import argparse
from pathlib import Path

from lightning_dp.cli.arguments import Commands


def add_command(commands: Commands) -> None:
    command = commands.add_parser("report", help="write report.html, with the privacy statement and charts")
    command.set_defaults(command=_report)
    command.add_argument("folder", metavar="RUN_DIR", type=Path, help="what run, tune, audit or a CSVLogger wrote to")


def _report(args: argparse.Namespace) -> None:
    from lightning_dp.tuning.report import write_report

    print(f"Wrote {write_report(args.folder)}")
