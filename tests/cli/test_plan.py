import json

import pytest

SIZES = ("plan", "--dataset-size", 5000, "--batch-size", 250)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_json_has_the_answer_at_the_top(cli):
    answer = strict(cli(*SIZES, "--epochs", 3, "--epsilon", 3, "--delta", 1e-6, "--json").out)
    assert (answer["solved_for"], answer["steps"], answer["delta"]) == ("noise_multiplier", 60, 1e-6)
    assert 2.985 <= answer["epsilon"] <= 3
    assert [row["epoch"] for row in answer["by_epoch"]] == [1, 2, 3]
    back = cli(*SIZES, "--epochs", 3, "--noise-multiplier", answer["noise_multiplier"], "--delta", 1e-6, "--json")
    assert strict(back.out)["epsilon"] == answer["epsilon"]


def test_no_noise_is_null_in_json(cli):
    assert strict(cli(*SIZES, "--epochs", 1, "--noise-multiplier", 0, "--json").out)["epsilon"] is None
    assert "ε = ∞" in cli(*SIZES, "--epochs", 1, "--noise-multiplier", 0).out


def test_the_printed_sigma_is_enough(cli):
    text = cli(*SIZES, "--epochs", 3, "--epsilon", 3).out
    assert all(part in text for part in ("PLD", "RDP", "Plain sum", "rule of thumb", "Membership inference"))
    sigma = text.splitlines()[0].rpartition("= ")[2].rstrip(".")
    assert "buys all 3 epochs" in cli(*SIZES, "--epochs", 3, "--epsilon", 3, "--noise-multiplier", sigma).out


def test_phases_imply_the_budget_and_the_length(cli):
    answer = strict(cli(*SIZES, "--phase", "2:3", "--phase", "1:2", "--json").out)
    assert answer["epochs"] == 5
    assert [phase["epsilon"] for phase in answer["phases"]] == pytest.approx([2, 3], rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [([], 1, "Give all but one"), (["--phase", "2"], 2, "EPSILON:EPOCHS"), (["--bands", "many"], 2, "whole number")],
)
def test_a_bad_request_names_its_cause(cli, arguments, status, cause):
    outcome = cli(*SIZES, *arguments, "--json")
    assert (outcome.status, outcome.out) == (status, "")
    assert cause in outcome.err
