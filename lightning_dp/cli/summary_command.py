"""`lightning-dp summary`: release noised totals by key, or plan such a report."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_dp.cli import arguments
from lightning_dp.cli.arguments import Commands, above_zero
from lightning_dp.cli.output import require_new_file, require_place, write, write_paid
from lightning_dp.cli.usage_errors import UsageError

USAGE = """%(prog)s FILE --keys FILE --epsilon X [--json | --csv] [--ledger PATH] [options]
       %(prog)s --plan [--epsilon X] [--expected TOTAL ... | FILE] [--chart FILE] [options]"""
CHART_SUFFIXES = (".png", ".svg", ".pdf")
FOR_BOTH = ("epsilon", "budget", "scale", "mechanism", "delta", "decimal")
FOR_A_REPORT = ("confidence", "unit_column", "key_column", "unit_case", "ledger")
_ROW_BYTES = 256  # of one total with its interval and its noise


def add_command(commands: Commands) -> None:
    command = commands.add_parser("summary", help="release noised totals by key, or plan them", usage=USAGE)
    command.set_defaults(command=_summary)
    command.add_argument("--epsilon", type=above_zero, metavar="X", help="what the report costs each unit")
    command.add_argument("--budget", type=int, metavar="N", help="the most that one unit adds; default: 65536")
    command.add_argument("--scale", type=above_zero, metavar="S", help="multiply values by S before the noise")
    command.add_argument("--mechanism", choices=("laplace", "gaussian"), help="default: laplace")
    command.add_argument("--delta", type=above_zero, metavar="D", help="for Gaussian noise; default: 1e-9")
    command.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, if 1,234 is unclear")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="write JSON")
    form.add_argument("--csv", action="store_true", help="write CSV")
    command.add_argument("--out", type=Path, metavar="FILE", help="a new file; .json and .csv choose the format")

    report = command.add_argument_group("a report")
    report.add_argument("file", nargs="?", type=Path, metavar="FILE", help="CSV or Parquet: unit, key, value")
    report.add_argument("--keys", type=Path, metavar="FILE", help="the keys to report, in a column named key")
    report.add_argument(
        "--measure", action="append", type=_measure, metavar="COLUMN=SCALE", help="repeatable; `count` counts rows"
    )
    report.add_argument("--compare", action="append", nargs=2, metavar="KEY", help="test a difference; repeatable")
    report.add_argument("--confidence", type=_share, metavar="P", help="of intervals and tests; default: 95%%")
    report.add_argument("--unit-column", metavar="NAME", help="default: unit")
    report.add_argument("--key-column", metavar="NAME", help="in both files; default: key")
    report.add_argument("--unit-case", choices=("ignore", "keep"), help="if two ids differ only in letter case")
    arguments.add_ledger(command)

    plan = command.add_argument_group("a plan, which reads no data and costs nothing")
    plan.add_argument("--plan", action="store_true")
    plan.add_argument("--expected", nargs="+", metavar="TOTAL", help="totals, or a file with columns key, expected")
    plan.add_argument("--relative-noise", type=_share, metavar="P", help="the target; default: 5%%")
    plan.add_argument("--chart", type=Path, metavar="FILE", help=f"a new file: {', '.join(CHART_SUFFIXES)}")


def _summary(args: argparse.Namespace) -> None:
    require_new_file("--out", args.out)
    suffix = args.out.suffix.lower() if args.out else ""
    form = "json" if args.json else "csv" if args.csv else suffix.removeprefix(".")
    result, comparisons = (_plan(args), []) if args.plan else _report(args)
    deliver = write if args.plan else write_paid

    if form == "json":
        extra = {"comparisons": list(map(dataclasses.asdict, comparisons))} if comparisons else {}
        deliver(json.dumps(result.to_dict() | extra, allow_nan=False) + "\n", args.out)
    elif form == "csv":
        deliver(result.to_csv(), args.out)
        print(result.describe(), *comparisons, sep="\n", file=sys.stderr)
    else:
        deliver("\n\n".join(map(str, [result, *comparisons])) + "\n", args.out)


def _report(args: argparse.Namespace) -> tuple[Any, list[Any]]:
    _refuse(args, ("expected", "relative_noise", "chart"), "belongs to a plan. Add --plan.")
    if None in (args.file, args.keys, args.epsilon):
        raise UsageError("A report needs FILE, --keys FILE and --epsilon X. To plan one without data, use --plan.")
    if args.measure and len(dict(args.measure)) < len(args.measure):
        raise UsageError("--measure names one column twice.")
    from lightning_dp.summaries.aggregation import summary_report
    from lightning_dp.summaries.keys import Keys

    keys = Keys.read(args.keys, **_given(args, ("key_column", "unit_column")))
    pairs = args.compare or []
    for key in (key for pair in pairs for key in pair):
        keys.index(key)  # a mistyped key is refused before ε is spent
    measures = args.measure and dict(args.measure)
    require_place(args.out, _most_bytes(keys.names, list(measures or ["value"]), len(pairs)))
    report = summary_report(args.file, keys, measures=measures, **_given(args, FOR_BOTH + FOR_A_REPORT))
    return report, [report.compare(first, second, measure) for first, second in pairs for measure in report.measures]


def _most_bytes(keys: Sequence[str], measures: list[str], comparisons: int) -> int:
    """Above the size of a report in any format. JSON spells a name at the greatest length."""
    rows = len(keys) + 2 * comparisons + 4  # the heading is shorter than four rows
    return len(measures) * len(json.dumps(list(keys))) + rows * (len(json.dumps(measures)) + len(measures) * _ROW_BYTES)


def _plan(args: argparse.Namespace) -> Any:
    if args.file:
        raise UsageError("A plan reads no data. Leave FILE out, and give the totals that you expect with --expected.")
    _refuse(args, ("keys", "measure", "compare", *FOR_A_REPORT), "belongs to a report, and not to --plan.")
    if args.chart and args.chart.suffix.lower() not in CHART_SUFFIXES:
        raise UsageError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}.")
    require_new_file("--chart", args.chart)
    from lightning_dp.summaries.summary_plan import plan_summary

    is_file = args.expected and len(args.expected) == 1 and Path(args.expected[0]).suffix[1:2].isalpha()
    plan = plan_summary(args.expected[0] if is_file else args.expected, **_given(args, (*FOR_BOTH, "relative_noise")))
    if args.chart:
        plan.save_chart(args.chart)
        print(f"Wrote {args.chart}", file=sys.stderr)
    return plan


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _refuse(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in _given(args, names):
        raise UsageError(f"--{name.replace('_', '-')} {reason}")


def _measure(text: str) -> tuple[str, float]:
    column, _, scale = text.rpartition("=")
    if not column:
        raise argparse.ArgumentTypeError(f"must be a column and its scale, such as count=8192, but is {text!r}")
    return column, above_zero(scale)


def _share(text: str) -> float:
    """0.05, or 5%."""
    return above_zero(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
