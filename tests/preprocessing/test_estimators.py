import math

import numpy as np
import pandas as pd
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from scipy.stats import median_abs_deviation, norm
from torch.utils.data import DataLoader

from lightning_dp import (
    DPStrategy,
    HashedVocabulary,
    PrivacyBudget,
    PrivacyError,
    PrivacyReport,
    PrivacyUnits,
    PrivateClassWeights,
    PrivateFrequencies,
    PrivateQuantiles,
    PrivateScaler,
    PrivateVocabulary,
    privacy_report,
)
from lightning_dp.accounting.run import Run
from lightning_dp.preprocessing.estimator import Allowance
from tests.helpers import quiet_trainer, table
from tests.strategy.helpers import Validated, assert_spread, loader


def budgeted(seed=0, **options):
    return quiet_trainer(DPStrategy(unsafe_seed=seed), [PrivacyBudget(epsilon=3.0, delta=1e-5)], **options)


def with_noise(sigma):
    return quiet_trainer(DPStrategy(sigma, unsafe_seed=0))


def laboratory_values(rng, people=2600):
    """Twelve tests, from nearly normal to very skewed, on scales from troponin's to platelets'."""
    values = np.geomspace(0.01, 250_000, 12) * rng.lognormal(0, np.tile([0.1, 0.4, 0.8, 1.2], 3), (people, 12))
    return np.where(rng.random(values.shape) < 0.1, np.nan, values)


@pytest.mark.parametrize("seed", range(3))
def test_a_twentieth_of_the_budget_finds_each_skewed_spread_within_a_quarter(seed):
    values = laboratory_values(np.random.default_rng(seed))
    scaler = PrivateScaler(budget_share=0.05).fit(budgeted(seed), pd.DataFrame(values))
    spreads = median_abs_deviation(values, scale="normal", nan_policy="omit")
    assert scaler.spread_.numpy() == pytest.approx(spreads, rel=0.25)
    assert (abs(scaler.centre_.numpy() - np.nanmedian(values, axis=0)) < 0.25 * spreads).all()


@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1), (1e9, 3), (-4e12, 1e5), (2e-7, 1e-12), (0, 1e30), (0.1, 1), (2, 1)]
)
def test_scaling_finds_any_offset_and_scale_with_gaps_or_one_common_value(offset, scale):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=2000)
    columns = [normal, np.where(rng.random(2000) < 0.5, np.nan, normal), normal * (rng.random(2000) < 0.4)]
    scaler = PrivateScaler(0.25).fit(with_noise(1.0), offset + scale * np.stack(columns, axis=1))
    assert scaler.centre_.tolist() == pytest.approx([offset] * 3, rel=0, abs=0.3 * scale)
    assert scaler.spread_.tolist() == pytest.approx([scale] * 3, rel=0.25, abs=0)


@pytest.mark.parametrize("sigma", [0.0, 1e6])
def test_a_spread_is_finite_and_above_zero_whatever_the_data_and_the_noise(sigma):
    values = np.tile([[1e308, math.nan, 0, 5, math.inf], [-1e308, math.nan, 0, 5, 5e-324]], 20)
    scaler = PrivateScaler().fit(with_noise(sigma), values)
    assert torch.cat([scaler.centre_, scaler.spread_, *scaler.transform(values)]).isfinite().all()
    assert (scaler.spread_ > 0).all()


def test_scaled_values_turn_back_and_a_missing_one_is_the_centre():
    scaler = PrivateScaler().fit_public([10.0, 20.0, 30.0])
    assert scaler.transform([20, 30, None]).tolist() == pytest.approx([0, 1 / 1.4826, 0])
    assert scaler.inverse_transform(scaler.transform([12.0])).item() == pytest.approx(12)


def test_quantiles_are_near_the_true_ones_and_bound_the_bins():
    values, shares = np.random.default_rng(0).lognormal(3, 1, (5000, 2)), [0.1, 0.5, 0.9]
    quantiles = PrivateQuantiles(shares).fit(budgeted(), values)
    below = (values[:, None] < quantiles.quantiles_.numpy()).mean(axis=0)
    np.testing.assert_allclose(below.T, [shares] * 2, atol=0.02)
    assert quantiles.transform([[0, 1e9], [15, math.nan]]).tolist() == [[0, 3], [1, 4]]


ESTIMATORS = [
    PrivateScaler(),
    PrivateQuantiles([0.1, 0.6]),
    PrivateFrequencies(5, 0.02, 2),
    PrivateVocabulary(max_per_unit=3),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("own_rows", [[[4, 4]] * 50, [[0, 1], [2, 3], [4, 0]]])
def test_one_person_moves_all_the_sums_by_no_more_than_was_booked(estimator, own_rows, monkeypatch):
    """The second fit is given the first one's answers, so both ask the same questions."""
    calls, answers, noised = [], [], Allowance.noised

    def spy(self, sums, sensitivity):
        calls.append((sums, self.sigma * sensitivity))
        answers.append(next(earlier, None))
        answers[-1] = noised(self, sums, sensitivity) if answers[-1] is None else answers[-1]
        return answers[-1]

    monkeypatch.setattr(Allowance, "noised", spy)
    others = np.random.default_rng(0).integers(0, 5, (40, 2)).tolist()
    for rows in (others, others + own_rows):
        earlier = iter(list(answers))
        estimator.fit(trainer := with_noise(1.0), rows, units=np.arange(len(rows)).clip(max=40))
    pairs = zip(calls[: len(calls) // 2], calls[len(calls) // 2 :], strict=True)
    moved = math.sqrt(sum(np.square((after - before) / std).sum() for (before, std), (after, _) in pairs))
    (booked,) = trainer.strategy.record.ledger.means
    assert 0.3 < moved * booked.sigma <= 1 + 1e-9


def test_counts_get_the_noise_that_they_state():
    counted = PrivateFrequencies(100_000, 0.25, ids_per_row=4).fit(with_noise(1.5), -np.ones((10, 4)))
    assert counted.noise_ == pytest.approx(1.5 / 0.5 * 2 / 10)
    assert_spread(counted.shares_, counted.noise_)


def test_class_weights_balance_people_and_stay_above_zero():
    labels, ids = [0] * 80 + [1] * 20 + [1] * 99, [*range(100), *[99] * 99]
    assert PrivateClassWeights(2).fit(with_noise(0.0), labels, ids).weights_.tolist() == pytest.approx([0.25, 1])
    drowned = PrivateClassWeights(50).fit(with_noise(100.0), labels)
    assert 0 < drowned.weights_.min() < drowned.weights_.max() == 1


@pytest.mark.parametrize("sigma", [0.0, 1.0])
def test_a_category_of_one_person_is_in_no_output_however_many_rows_they_have(sigma):
    wards = ["cardiology"] * 200 + ["oncology"] * 100 + [f"ZQX{row}" for row in range(300)] + ["ZQXRARE"] * 500
    patients = PrivacyUnits(range(1100), np.arange(1100).clip(max=600))
    vocabulary = PrivateVocabulary().fit(trainer := with_noise(sigma), wards, patients)
    assert vocabulary.categories_ == ["cardiology", "oncology"]
    assert vocabulary.transform(["oncology", "ZQXRARE", None]).tolist() == [2, 0, 0]
    ((call, stored),) = trainer.strategy.record.means.items()
    assert b"ZQX" not in bytes(stored)
    assert "1100" not in call  # The number of rows is private.


def test_the_threshold_holds_a_new_pair_back_with_the_chance_that_was_booked(monkeypatch):
    def selected(count):
        monkeypatch.setattr(Allowance, "noised", lambda *_, **__: np.array([count]))
        return PrivateVocabulary(0.25, max_per_unit=10).fit(with_noise(1.0), ["a", "a"]).categories_

    threshold = 2 + norm.isf(1e-5 / 1000 / 10, scale=2)
    assert (selected(threshold - 1e-6), selected(threshold + 1e-6)) == ([], ["a"])


def test_the_thresholds_take_their_part_out_of_delta(monkeypatch):
    monkeypatch.setattr("lightning_dp.accounting.side_releases._SELECTION_DELTA_SHARE", 0.45)
    trainer = budgeted()
    for _ in range(2):
        PrivateVocabulary(0.1).fit(trainer, ["a"] * 64)
    trainer.fit(Validated(), loader())
    trainer.save_checkpoint("run.ckpt")
    report, sigma = PrivacyReport.from_checkpoint("run.ckpt"), trainer.strategy.record.ledger.means[0].sigma
    oracle = PLDAccountant(value_discretization_interval=1e-3).compose(GaussianDpEvent(sigma), 2)
    oracle.compose(PoissonSampledDpEvent(0.25, GaussianDpEvent(report.noise_multiplier)), 4)
    assert (report.delta, report.private_means) == (1e-5, 2)
    assert report.epsilon == pytest.approx(oracle.get_epsilon(1e-6), abs=0.01)
    assert 2.94 < report.epsilon <= 3
    assert Run("pld", 1e-5, (10.0,), exposure=1e-5).spent(0).epsilon == math.inf


class Prepared(Validated):
    def setup(self, stage):
        self.scaler = PrivateScaler().fit(self.trainer, torch.arange(64.0))
        self.words = PrivateVocabulary(0.5).fit(self.trainer, [["café", "ü"]] * 64)


def test_a_resume_restores_them_for_free_and_the_start_up_check_accepts_them():
    first, second = Prepared(), Prepared()
    trainer, resumed = with_noise(1.0), quiet_trainer(DPStrategy(1.0, unsafe_seed=1), max_epochs=2)
    trainer.fit(first, loader())
    trainer.save_checkpoint("run.ckpt")
    resumed.fit(second, loader(), ckpt_path="run.ckpt")
    assert (second.scaler.centre_, second.scaler.spread_) == (first.scaler.centre_, first.scaler.spread_)
    assert sorted(second.words.categories_) == ["café", "ü"]
    assert torch.equal(second.words.counts_, first.words.counts_)
    assert (resumed.strategy.report().private_means, resumed.strategy.report().caveats) == (2, ("unsafe_seed",))


def test_the_start_up_check_reports_a_fit_that_nothing_paid_for():
    model, trainer = Validated(), with_noise(1.0)
    model.scaler = PrivateScaler().fit(trainer, torch.arange(64.0)).fit_public(torch.arange(64.0))
    trainer.fit(model, loader())
    assert "fitted_preprocessing" in trainer.strategy.report().caveats


def test_the_start_up_check_reports_a_fit_that_another_trainer_paid_for():
    model, trainer = Validated(), with_noise(1.0)
    model.scaler = PrivateScaler().fit(with_noise(1.0), torch.arange(64.0))
    trainer.fit(model, loader())
    assert "fitted_preprocessing" in trainer.strategy.report().caveats


def test_a_release_after_the_fit_is_in_the_models_own_report():
    model, trainer = Validated(), quiet_trainer(DPStrategy(2.0))
    trainer.fit(model, loader())
    before = privacy_report(model).epsilon
    PrivateFrequencies(2, 0.5).fit(trainer, np.arange(64) % 2)
    assert before < privacy_report(model).epsilon == trainer.strategy.report().epsilon


@pytest.mark.parametrize("rows", [63, 64, 65])
def test_the_statement_says_if_other_rows_were_scaled_than_trained_on(rows):
    PrivateScaler().fit(trainer := with_noise(1.0), torch.arange(float(rows)))
    trainer.fit(Validated(), loader())
    assert ("other_units" in trainer.strategy.report().caveats) is (rows != 64)


def test_a_vocabulary_of_flattened_documents_is_refused():
    PrivateVocabulary().fit(trainer := with_noise(1.0), ["fever"] * 63 + ["zqx"] * 80)
    with pytest.raises(PrivacyError, match="list of words"):
        trainer.fit(Validated(), loader())


def test_the_width_of_padded_ids_is_not_released():
    def released(width):
        PrivateFrequencies(3, ids_per_row=2).fit(trainer := with_noise(1.0), [[1] + [-1] * width] * 9)
        return trainer.strategy.record.means

    assert released(4) == released(36)
    with pytest.raises(PrivacyError, match="ids_per_row"):
        PrivateFrequencies(3).fit(with_noise(1.0), [[1, -1]])


def test_a_fit_by_row_is_refused_where_people_are_protected():
    trainer, people = with_noise(1.0), PrivacyUnits(table(64), np.arange(64) // 2)
    PrivateVocabulary().fit(trainer, ["a"] * 64)
    with pytest.raises(PrivacyError, match="units="):
        trainer.fit(Validated(), DataLoader(people, 8))


def test_hashed_ids_are_fixed_and_keep_zero_for_a_missing_value():
    ids = HashedVocabulary(1000).transform([7, "7", 7.0, None, "fuel"]).tolist()
    assert ids[0] == ids[1] == ids[2] != ids[4]
    assert ids[3] == 0
    assert HashedVocabulary.hash("") == 0xE4A6A0577479B2B4
    assert [len(row) for row in HashedVocabulary().transform([["a", "b"], []])] == [2, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PrivateScaler().fit_public(["secret"]), "must hold numbers"),
        (lambda: PrivateScaler().fit_public([]), "no rows"),
        (lambda: PrivateScaler().fit_public([[1, 2]]).transform([[1]]), "the 2 columns"),
        (lambda: PrivateScaler().fit_public([1, 2], PrivacyUnits([0], [0])), "one row for each row"),
        (lambda: PrivateQuantiles([0.5, 0.2]), "rising order"),
        (lambda: PrivateClassWeights(2).fit_public(["secret"]), "whole numbers"),
        (lambda: PrivateVocabulary().fit_public(pd.DataFrame({"a": ["secret"]})), "one column"),
        (lambda: PrivateScaler().fit(quiet_trainer("auto"), [1.0]), "DPStrategy"),
    ],
)
def test_bad_input_is_refused_without_quoting_it(call, message):
    with pytest.raises(PrivacyError, match=message) as refusal:
        call()
    assert "secret" not in str(refusal.value)
