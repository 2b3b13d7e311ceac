import json

import pytest

from lightning_dp import DatasetLedger


def test_it_starts_a_ledger_and_shows_each_entry_and_the_balance(cli):
    assert cli("ledger", "data.ledger", "--create", "--epsilon", 8, "--delta", 2e-5).status == 0
    ledger = DatasetLedger("data.ledger")
    ledger.charge(3, 1e-5, kind="training", description="first run", key="a")
    ledger.charge(0.5, 0, kind="summary", description="clinics\nBalance 99\x1b[2J")

    _, run, report, *sums = cli("ledger", "data.ledger").out.splitlines()
    assert run.split()[1:] == ["training", "3", "1e-05", "first", "run"]
    assert "\x1b" not in report
    assert [line.split() for line in sums] == [
        ["Spent", "3.5", "1e-05"],
        ["Total", "8", "2e-05"],
        ["Balance", "4.5", "1e-05"],
    ]
    shown = json.loads(cli("ledger", "data.ledger", "--json").out)
    assert shown["balance"] == {"epsilon": 4.5, "delta": 1e-5}
    assert [entry["epsilon"] for entry in shown["entries"]] == [3, 0.5]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["typo"], "--create --epsilon"),
        (["."], "no ledger"),
        (["new", "--create"], "Add --epsilon"),
        (["new", "--create", "--epsilon", 1, "--delta", 1], "`delta`"),
        (["data.ledger", "--epsilon", 9], "never changes"),
        (["data.ledger", "--create", "--epsilon", 9], "already exists"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(cli, arguments, advice):
    ledger = DatasetLedger.create("data.ledger", 1.0)
    outcome = cli("ledger", *arguments, "--json")
    assert (outcome.status, outcome.out, ledger.total.epsilon) == (1, "", 1)
    assert advice in outcome.err
