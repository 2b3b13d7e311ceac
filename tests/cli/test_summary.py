import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from lightning_dp import DatasetLedger
from tests.summaries.exact import NO_NOISE

KEYS = ["north", "=1+1", "<b>x</b>", "\x1b[2J", str(2**128 - 1)]
REPORT = ("summary", "rows.csv", "--keys", "keys.csv")


@pytest.fixture(autouse=True)
def files(cli):
    Path("keys.csv").write_text("\n".join(["key", *KEYS]))
    Path("rows.csv").write_text("unit,key,value\nann,north,40\nbob,north,2\nbob,=1+1,5\ncat,hidden,9\n")


def test_json_holds_every_declared_key_and_no_other(cli):
    outcome = cli(*REPORT, "--epsilon", NO_NOISE, "--json", "--compare", "north", "=1+1")
    report = json.loads(outcome.out)
    found = [(bucket["bucket"], bucket["metric"]) for bucket in report["buckets"]]
    assert found == list(zip(KEYS, [42, 5, 0, 0, 0], strict=True))
    assert (report["epsilon"], report["noise_std"], outcome.err) == (NO_NOISE, 0, "")
    assert (report["comparisons"][0]["difference"], report["comparisons"][0]["distinguishable"]) == (37, True)


@pytest.mark.parametrize("form", [(), ("--json",), ("--csv",)])
def test_only_the_totals_depend_on_the_data(cli, form):
    before = cli(*REPORT, "--epsilon", NO_NOISE, "--budget", 50, *form)
    with Path("rows.csv").open("a") as file:
        file.write("dan,hidden,99999\ndan,other,1\neve,north,0\n")
    assert cli(*REPORT, "--epsilon", NO_NOISE, "--budget", 50, *form) == before


def test_keys_stay_text_in_a_spreadsheet_and_a_terminal(cli):
    assert cli(*REPORT, "--epsilon", NO_NOISE, "--measure", "count=10", "--out", "report.csv").status == 0
    rows = list(csv.DictReader(io.StringIO(Path("report.csv").read_text())))
    assert [(row["bucket"], float(row["metric"])) for row in rows[:3]] == [("north", 2), ("'=1+1", 1), ("<b>x</b>", 0)]
    table = cli(*REPORT, "--epsilon", 10, "--confidence", "99.9999%", "--compare", "north", "=1+1").out
    assert "\x1b" not in table
    assert "9,268" in table
    assert "not distinguishable" in table


def test_reports_draw_on_the_ledger_until_it_is_spent(cli):
    ledger = DatasetLedger.create("ledger.json", 3)
    first, second = (cli(*REPORT, "--epsilon", 2, "--ledger", "ledger.json") for _ in range(2))
    assert (first.status, second.status, second.out) == (0, 1, "")
    assert [(entry.kind, entry.epsilon) for entry in ledger.entries] == [("summary", 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--compare", "north", "nort"), "not one of the declared keys"),
        (("--out", "rows.csv"), "already exists"),
        (("--out", "nowhere/report.csv"), "no folder"),
        (("--keys", "rows.csv"), "it is the data"),
        (("--keys", "absent.csv"), "Cannot read absent.csv"),
        (("--confidence", "95"), "`confidence`"),
        (("--measure", "count=1", "--measure", "count=2"), "twice"),
        (("--chart", "plan.png"), "Add --plan"),
        (("--plan",), "reads no data"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_spent(cli, options, message):
    ledger = DatasetLedger.create("ledger.json", 3)
    outcome = cli(*REPORT, "--epsilon", 1, "--ledger", "ledger.json", *options)
    assert (outcome.status, outcome.out, ledger.entries) == (1, "", [])
    assert message in outcome.err


def test_a_plan_takes_totals_or_a_file(cli):
    Path("guess.csv").write_text("key,expected\nnorth,500\n")
    for expected in ("500.0", "guess.csv"):
        plan = json.loads(cli("summary", "--plan", "--expected", expected, "--relative-noise", "10%", "--json").out)
        assert plan["epsilon_needed"] == pytest.approx(2**0.5 * 65_536 / 50, rel=1e-4)
    assert "185,364" in cli("summary", "--plan", "--epsilon", 10, "--chart", "plan.png").out
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_here_imports_torch():
    code = (
        "import sys; from lightning_dp import plan_summary, private_sum; from lightning_dp.cli import main;"
        f"sys.exit(main({[*REPORT, '--epsilon', '1']}) or 'torch' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, env=environment)


def test_the_options_that_refusals_point_to_are_taken(cli):
    Path("guess.csv").write_text('key,expected\nnorth,"1,500"\n')
    plan = ("summary", "--plan", "--expected", "guess.csv", "--json")
    assert "`decimal`" in cli(*plan).err
    assert json.loads(cli(*plan, "--decimal", ".").out)["buckets"][0]["expected"] == 1500

    Path("rows.csv").write_text("unit,key,value\nann,north,40\nAnn,north,40\n")
    report = (*REPORT, "--epsilon", NO_NOISE, "--budget", 50, "--json")
    assert "`unit_case`" in cli(*report).err
    assert json.loads(cli(*report, "--unit-case", "ignore").out)["buckets"][0]["metric"] == 50


def test_a_fresh_process_reads_the_months_that_pandas_wrote_to_parquet():
    pd.DataFrame({"unit": [1], "key": pd.PeriodIndex(["2024-05"], freq="M"), "value": [3]}).to_parquet("rows.parquet")
    Path("keys.csv").write_text("key\n2024-05\n")
    command = ["summary", "rows.parquet", "--keys", "keys.csv", "--epsilon", str(NO_NOISE), "--json"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-m", "lightning_dp.cli", *command], env=environment)
    assert json.loads(output)["buckets"][0]["metric"] == 3
