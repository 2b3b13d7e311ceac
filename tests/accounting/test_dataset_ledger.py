"""A dataset's ledger adds up exactly, is never overspent, and survives races and kills."""

import json
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp import DatasetLedger, PrivacyError


def charge(ledger, epsilon, delta=0.0, description="a report", **run):
    ledger.charge(epsilon, delta, kind="summary", description=description, **run)


@pytest.fixture
def ledger():
    return DatasetLedger.create("data.ledger", 10.0, 1e-4)


def test_three_tenths_fit_in_three_tenths_and_nothing_more_does():
    ledger = DatasetLedger.create("data.ledger", 0.3, 3e-5)
    for _ in range(3):
        charge(ledger, 0.1, 1e-5)
    assert (ledger.spent, ledger.balance) == ((0.3, 3e-5), (0, 0))
    with pytest.raises(PrivacyError, match=r"only ε = 0\.0"):
        charge(ledger, 1e-300)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(0, 0.6), max_size=6))
def test_just_what_fits_is_accepted_and_the_balance_can_be_spent(tmp_path_factory, amounts):
    ledger, spent = DatasetLedger.create(tmp_path_factory.mktemp("ledger") / "file", 1.0), 0
    for amount in amounts:
        exact = int(Decimal(repr(amount)).scaleb(400))
        if spent + exact <= 10**400:
            charge(ledger, amount)
            spent += exact
        else:
            with pytest.raises(PrivacyError):
                charge(ledger, amount)
    charge(ledger, *ledger.balance)
    assert 0 <= ledger.balance.epsilon < 1e-15


@pytest.mark.parametrize(
    ("epsilon", "delta"), [(10.5, 0), (1, 2e-4), (math.inf, 0), (math.nan, 0), (-1, 0), (1, -1e-6), ("1", 0)]
)
def test_a_refused_charge_changes_nothing(ledger, epsilon, delta):
    before = ledger.path.read_bytes()
    with pytest.raises(PrivacyError):
        charge(ledger, epsilon, delta)
    with pytest.raises(PrivacyError):
        ledger.require(epsilon, delta)
    ledger.require(10, 1e-4)
    assert ledger.path.read_bytes() == before


def test_a_resumed_run_pays_once_and_never_gets_money_back(ledger):
    charge(ledger, 6.0, 1e-5, key="run")
    ledger.note_progress("run", 100)
    ledger.require(8.0, 1e-5, key="run")
    charge(ledger, 8.0, 1e-5, key="run", progress=100)
    charge(ledger, 2.0, 1e-6, key="run", progress=150)
    assert [(entry.epsilon, entry.delta, entry.progress) for entry in ledger.entries] == [(8.0, 1e-5, 150)]


def test_a_fork_from_an_older_copy_pays_in_full(ledger):
    charge(ledger, 4.0, key="run")
    ledger.note_progress("run", 100)
    ledger.note_progress("run", 20)
    charge(ledger, 4.0, key="run", progress=50)
    ledger.note_progress("run", 200)
    charge(ledger, 5.0, key="run", progress=200)
    assert ledger.spent.epsilon == 9
    with pytest.raises(PrivacyError, match="older copy"):
        ledger.require(4.0, 0, key="run", progress=100)
    with pytest.raises(PrivacyError, match="no entry"):
        ledger.note_progress("another", 1)


def test_a_mistyped_path_starts_no_budget_and_creating_overwrites_nothing(ledger):
    with pytest.raises(PrivacyError, match=r"lightning-dp ledger .*typo --create --epsilon"):
        DatasetLedger("typo")
    charge(ledger, 1.0)
    with pytest.raises(PrivacyError, match="already exists"):
        DatasetLedger.create("data.ledger", 99.0)
    assert (ledger.total.epsilon, len(ledger.entries), Path("typo").exists()) == (10, 1, False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("1.25", "0.25"),
        lambda text: "[1]",
        lambda text: "[" * 100_000,
        lambda text: json.dumps(json.loads(text) | {"entries": []}),
    ],
)
def test_a_damaged_file_is_refused_and_left_as_it_is(ledger, damage):
    charge(ledger, 1.25)
    ledger.path.write_text(damaged := damage(ledger.path.read_text()))
    with pytest.raises(PrivacyError, match="damaged"):
        charge(ledger, 1.0)
    assert ledger.path.read_text() == damaged


def test_a_newer_file_is_refused_and_one_that_an_editor_saved_again_is_read(ledger):
    stored = json.loads(ledger.path.read_text())
    ledger.path.write_text(json.dumps(stored, indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert ledger.total == (10, 1e-4)
    ledger.path.write_text(json.dumps(stored | {"version": stored["version"] + 1}))
    with pytest.raises(PrivacyError, match="newer"):
        DatasetLedger("data.ledger")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_a_charge_goes_through_a_link_and_keeps_the_files_permissions(ledger, monkeypatch):
    ledger.path.chmod(0o660)
    Path("elsewhere").mkdir()
    Path("link").symlink_to("data.ledger")
    linked = DatasetLedger("link")
    monkeypatch.chdir("elsewhere")
    charge(linked, 1.0)
    assert (ledger.spent.epsilon, Path("../link").is_symlink(), ledger.path.stat().st_mode & 0o777) == (1, True, 0o660)


def _spend_until_refused(path, name, dies_while_writing):
    """Each charge that returns is noted in a file, as a release would be made."""
    ledger = DatasetLedger(path)
    if dies_while_writing:  # with the lock held, and the new file written but not yet in place
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    with open(f"{name}.released", "w", buffering=1) as released:
        for count in range(1000):
            try:
                charge(ledger, 0.1, 1e-7, f"{name}-{count}")
            except PrivacyError as error:
                sys.exit("has only" not in str(error))
            released.write(f"{name}-{count}\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_racing_processes_with_kills_never_overspend_or_damage_it():
    ledger = DatasetLedger.create("data.ledger", 20.0)
    Path("link").symlink_to("data.ledger")
    paths, chance = ["data.ledger", "link", ledger.path], random.Random(0)

    def start(name, dies_while_writing=False):
        arguments = (paths[name % 3], name, dies_while_writing)
        process = multiprocessing.get_context("fork").Process(target=_spend_until_refused, args=arguments)
        process.start()
        return process

    processes = [start(name, dies_while_writing=name < 2) for name in range(8)]
    killed, deadline = [], time.monotonic() + 60
    while len(entries := ledger.entries) < 150 and time.monotonic() < deadline:  # it is whole at every moment
        if len(entries) > 15 * len(killed):
            # The latest writer is the likeliest to be in the middle of a charge.
            time.sleep(chance.random() / 500)
            killed.append(processes[int(entries[-1].description.partition("-")[0])])
            killed[-1].kill()
            processes.append(start(len(processes)))
        time.sleep(0.002)
    for process in processes:
        process.join(60)

    written = [entry.description for entry in ledger.entries]
    released = {line for file in Path().glob("*.released") for line in file.read_text().split()}
    assert {process.exitcode for process in processes} == {0, -signal.SIGKILL}
    assert killed
    assert len(written) == len(set(written)) == 200
    assert ledger.balance.epsilon == 0
    assert released <= set(written)
    assert len(released) >= 200 - len(killed)


@pytest.mark.parametrize(
    ("accepted", "refused"),
    [(["row", None, "Row"], "person"), (["person", "patient", "person"], "user"), ([None, "patient"], "row")],
)
def test_epsilons_for_different_units_are_not_added(accepted, refused):
    ledger = DatasetLedger.create("units.ledger", 8.0)
    for unit in accepted:
        ledger.charge(1, 0, kind="summary", description="", unit=unit)
    with pytest.raises(PrivacyError, match="do not add up"):
        ledger.require(1, 0, unit=refused)
    with pytest.raises(PrivacyError, match="do not add up"):
        ledger.charge(1, 0, kind="summary", description="", unit=refused)
    assert ledger.spent.epsilon == len(accepted)
