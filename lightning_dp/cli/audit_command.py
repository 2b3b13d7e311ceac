"""`lightning-dp audit`: attack a recipe's run, and set a lower bound on ε beside its claim."""

import argparse
import contextlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_dp.cli import arguments, catalogue
from lightning_dp.cli.folder import RunFolder
from lightning_dp.cli.output import require_room
from lightning_dp.cli.usage_errors import UsageError
from lightning_dp.files import json_text, write_text

if TYPE_CHECKING:
    from lightning_dp.auditing import AuditResult

USAGE = """%(prog)s NAME|FILE.yaml [--data.path P] [--epsilon E | --noise-multiplier S | --no-privacy]
                          [--canaries M] [--out DIR] [--json] [--any.config.key VALUE ...]"""
EPILOG = """The weights are thrown away, so no ledger is charged. The exit status is 1 if the claim is refuted.
To audit a finished run: lightning-dp audit DIR/config.yaml --out DIR"""


def add_command(commands: arguments.Commands) -> None:
    summary = "attack a run with canaries, for a lower bound on its ε"
    command = commands.add_parser("audit", help=summary, usage=USAGE, epilog=EPILOG, allow_abbrev=False)
    command.set_defaults(command=_audit)
    arguments.add_recipe(command)
    arguments.add_privacy_options(command)
    add = command.add_argument
    add("--canaries", type=int, default=5000, metavar="M", help="more give a tighter bound; default: 5000")
    add("--out", type=Path, metavar="DIR", help="add audit.json and the HTML report to this folder, new or a run's")
    add("--json", action="store_true", help="print JSON alone")
    add("--ckpt_path", "--ckpt-path", "--trainer.ckpt_path", help=argparse.SUPPRESS)


def _audit(args: argparse.Namespace) -> None:
    config = catalogue.find_config(args.recipe)
    if args.ckpt_path is not None:
        raise UsageError("An audit plants its canaries before step 1, so it cannot resume. Leave out --ckpt_path.")
    if args.out is not None:
        require_room("--out", args.out)
    arguments.require_extra("audit")
    if (outcome := _run_audit(config, args)) is None:
        return
    result, settings = outcome
    text = json_text(result.to_dict() | {"settings": settings})
    print(text if args.json else f"\n{result}", flush=True)
    if args.out is not None:
        _save(text, args.out)
    if not result.passed:
        raise UsageError("The audit refuted the claimed ε.")


def _run_audit(config: Path, args: argparse.Namespace) -> "tuple[AuditResult, dict[str, str]] | None":
    """The result, and the settings that it is about. None in every process but the first."""
    from lightning_dp.auditing import audit
    from lightning_dp.cli.config import RecipeCLI
    from lightning_dp.cli.processes import leave_group
    from lightning_dp.cli.terminal import quiet_lightning
    from lightning_dp.tuning.report.shown_settings import settings_of

    privacy = replace(arguments.privacy_options(args), ledger=None)
    notes = sys.stdout if "--print_config" in args.unknown else sys.stderr
    with contextlib.redirect_stdout(notes), quiet_lightning(), tempfile.TemporaryDirectory() as scratch:
        cli = RecipeCLI(config, arguments.overrides(args), privacy, lambda: RunFolder(Path(scratch)))
        result = audit(cli.trainer, cli.model, datamodule=cli.datamodule, canaries=args.canaries)
        leave_group(cli.trainer)
    return (result, settings_of(cli.resolved())) if cli.trainer.is_global_zero else None


def _save(text: str, out: Path) -> None:
    from lightning_dp.tuning.report import write_report
    from lightning_dp.tuning.report.evidence import read_folder

    write_text(out / "audit.json", text + "\n")
    write_report(out)
    if mismatch := read_folder(out).audit_mismatch:
        print(f"{mismatch} The report says so.", file=sys.stderr)
    print(f"Wrote audit.json and the report in {out}", file=sys.stderr)
