"""People are sampled, their rows averaged, and the average clipped once."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from lightning_dp import DPStrategy, PrivacyBudget, PrivacyError, PrivacyUnits
from tests.engine.test_bound import ROWS, drawn, problems
from tests.engine.test_layers import LAYERS, wavy_loss
from tests.helpers import (
    FALLS_BACK,
    Gradients,
    Task,
    classify,
    clip_and_sum,
    clipped_sum,
    example_gradients,
    mlp,
    quiet_trainer,
    relative_error,
    table,
)

UNEVEN = list("abacbbddddddeddbf")


def assert_exact_by_unit(task, data, ids, **options):
    rows = example_gradients(task, data)
    units = torch.stack([rows[[own == unit for own in ids]].mean(0) for unit in set(ids)])
    clip = float(units.norm(dim=1).median())
    assert relative_error(clipped_sum(task, PrivacyUnits(data, ids), clip, **options), clip_and_sum(units, clip)) < 1e-5


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_is_exact_on_the_fast_path_with_uneven_units(name):
    layer, inputs = LAYERS[name]
    data = TensorDataset(torch.cat([inputs() for _ in range(3)])[: len(UNEVEN)])
    assert_exact_by_unit(Task(layer(), wavy_loss), data, UNEVEN)


@drawn(40)
@given(problems(), st.lists(st.integers(0, 2), min_size=ROWS, max_size=ROWS))
def test_drawn_models_and_groupings_match_the_loop(problem, ids):
    assert_exact_by_unit(*problem, ids)


@pytest.mark.parametrize(
    "options", [{"mode": "one_by_one"}, *({"strategy": {"max_physical_batch_size": size}} for size in (1, 4, 9))]
)
def test_the_update_is_the_same_however_it_is_split(options):
    assert_exact_by_unit(Task(mlp()), table(len(UNEVEN)), UNEVEN, **options)


def test_a_units_rows_may_differ_in_shape():
    data = [(torch.randn(1 + row % 3, 4),) for row in range(len(UNEVEN))]
    assert_exact_by_unit(Task(mlp(), lambda net, batch: net(batch[0]).sin().mean()), data, UNEVEN)


def test_a_units_rows_may_take_different_branches():
    def branching(net, batch):
        return sum(net(x).sin().sum() if y else net(x).sum() for x, y in zip(*batch, strict=True))

    with pytest.warns(match=FALLS_BACK):
        assert_exact_by_unit(Task(mlp(), branching), table(len(UNEVEN)), UNEVEN)


@pytest.mark.parametrize("physical", [None, 64])
@pytest.mark.parametrize("scale", [1, 1e6, 1e25, torch.nan])
def test_removing_a_person_with_500_rows_moves_the_sum_by_at_most_c(scale, physical):
    task, data, ids = Task(mlp()), table(540), [0] * 500 + [1 + row // 3 for row in range(40)]
    data.tensors[1][:500] = 2
    data.tensors[0][:250] *= scale
    options = {"clip": 0.05, "strategy": {"max_physical_batch_size": physical}}
    everyone = clipped_sum(task, PrivacyUnits(data, ids), **options)
    others = clipped_sum(task, PrivacyUnits(Subset(data, range(500, 540)), ids[500:]), **options)
    assert (everyone - others).norm() / 0.05 == pytest.approx(0 if scale != scale else 1, abs=1e-4)


def sampled_rows(units, rows, steps, batch_size):
    """For each step and row, the weight that the row had."""
    seen, strategy = Gradients(), DPStrategy(noise_multiplier=0.0, max_grad_norm=2.0)
    task = Task(nn.Linear(rows, 1, bias=False), lambda net, batch: net(batch[0]).sum())
    quiet_trainer(strategy, [seen], max_steps=steps).fit(task, DataLoader(units, batch_size=batch_size))
    return torch.stack(seen.steps) * batch_size


def test_people_are_sampled_whole_and_equally_often():
    weights = sampled_rows(PrivacyUnits(TensorDataset(torch.eye(len(UNEVEN))), UNEVEN), len(UNEVEN), 500, batch_size=2)
    for person, count in Counter(UNEVEN).items():
        own = weights[:, [owner == person for owner in UNEVEN]] * count
        joined = own[:, :1].round()
        torch.testing.assert_close(own, joined.expand_as(own), atol=1e-5, rtol=0)
        assert joined.mean() == pytest.approx(1 / 3, abs=6 * (2 / 9 / 500) ** 0.5)


def test_a_limit_on_rows_takes_a_fresh_choice_each_step():
    units = PrivacyUnits(TensorDataset(torch.eye(8)), [7, 3, 3, 3, 3, 3, 3, 9], max_rows_per_unit=2)
    weights = sampled_rows(units, 8, 300, batch_size=3)
    assert (weights[:, [0, 7]].round() == 1).all()
    assert ((weights[:, 1:7] > 0).sum(1) == 2).all()
    assert weights[:, 1:7].mean(0).tolist() == pytest.approx([1 / 6] * 6, abs=3 * (2 / 9 / 300) ** 0.5)


def test_a_subset_of_units_is_honoured():
    units = Subset(PrivacyUnits(TensorDataset(torch.eye(6)), list("abcabc")), [2, 0])
    assert sampled_rows(units, 6, 1, batch_size=2)[0].tolist() == [0.5, 0, 0.5, 0.5, 0, 0.5]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_report_names_the_unit_and_counts_people(workers):
    units = PrivacyUnits(list(table(200)), torch.arange(200) // 5, name="customer")
    trainer = quiet_trainer(DPStrategy(), [PrivacyBudget(3.0)], accumulate_grad_batches=2)
    trainer.fit(Task(mlp()), DataLoader(units, batch_size=5, num_workers=workers))
    report = trainer.strategy.report()
    assert (report.unit, report.units, report.sample_rate, report.steps) == ("customer", 40, 0.25, 4)
    assert "customer" in str(report)


def test_without_privacy_a_batch_holds_all_rows_of_its_units():
    data = table(6)
    first, second = DataLoader(PrivacyUnits(data, list("abcaab")), batch_size=2)
    assert torch.equal(first[0], data.tensors[0][[0, 3, 4, 1, 5]])
    assert classify(mlp(), second).isfinite()


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, pd.Series, lambda ids: list(torch.tensor(ids))])
def test_ids_may_come_in_any_container(convert):
    assert len(PrivacyUnits(table(4), convert([5, 9, 5, 5]))) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ids": [1, 2]}, "one id for each"),
        ({"ids": [1, None, 2]}, r"ids\[1\]"),
        ({"ids": np.array([1, 2, np.nan])}, r"ids\[2\]"),
        ({"ids": pd.Series(["a", None, "b"], dtype="string")}, r"ids\[1\]"),
        ({"ids": ["a", "A", "b"]}, r"ids\[1\].*ids\[0\] only in letter case"),
        ({"ids": ["a", " ", "b"]}, "blank"),
        ({"ids": [1, 2, 3], "max_rows_per_unit": 0}, "max_rows_per_unit"),
        ({"ids": [1, 2, 3], "name": ""}, "name"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(PrivacyError, match=cause):
        PrivacyUnits(table(3), **arguments)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda data: ConcatDataset([PrivacyUnits(data, range(8)), table(8)]), "whole training set"),
        (lambda data: PrivacyUnits(Subset(data, [0, 1, 0]), range(3)), "more than once"),
        (lambda data: ConcatDataset([data, Subset(data, [-1])]), "more than once"),
    ],
)
def test_a_training_set_that_hides_who_is_who_is_refused(build, cause):
    with pytest.raises(PrivacyError, match=cause):
        quiet_trainer().fit(Task(mlp()), DataLoader(build(table(8)), batch_size=2))
