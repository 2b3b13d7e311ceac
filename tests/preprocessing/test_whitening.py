import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp import DPStrategy, PrivacyBudget, PrivacyError, private_mean, private_whitening
from lightning_dp.accounting import Receipt
from lightning_dp.core import SecretRandom
from lightning_dp.preprocessing.moments import release_second_moment, release_whitening
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Validated, assert_spread, loader


def whiten(values, sigma, bound=1.0, **options):
    return private_whitening(quiet_trainer(DPStrategy(sigma, unsafe_seed=0)), values, bound, 0.25, **options)


class Transcript:
    """Stands in for the noise. It notes each sum in units of its noise, and can answer as another run was answered."""

    def __init__(self, answers=None):
        self.sums, self.answers, self.random = [], answers or [], SecretRandom((0,))

    def add_normal(self, values, std, then_scale=1.0):
        self.sums.append(values / std)
        if len(self.answers) < len(self.sums):
            self.random.add_normal(values, std, then_scale)
            self.answers.append(values.clone())
        values.copy_(self.answers[len(self.sums) - 1])


class WithOneMore:
    """The number of rows is public, so a neighbour goes by the same one."""

    def __init__(self, rows, record):
        self.shape, self.rows = rows.shape, torch.cat([rows, rows.new_tensor([record])])

    def __len__(self):
        return self.shape[0]

    def detach(self):
        return self.rows


def privacy_loss(record, directions):
    """The μ that one added row causes over all the parts of a release with σ = 2, which is booked as μ = 1/2."""
    rows = 0.1 * torch.randn(200, 3, dtype=torch.float64) + 0.3
    without = Transcript()
    release_whitening(rows, 1.0, directions, Receipt(2.0), without)
    with_it = Transcript(without.answers)
    release_whitening(WithOneMore(rows, record), 1.0, directions, Receipt(2.0), with_it)
    return math.sqrt(sum((a - b).square().sum() for a, b in zip(without.sums, with_it.sums, strict=True)))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.floats() | st.floats(-1, 1), min_size=3, max_size=3), st.integers(0, 2))
def test_no_row_reveals_more_than_was_booked(record, directions):
    assert privacy_loss(record, directions) <= 0.5 + 1e-9


@pytest.mark.parametrize("directions", [0, 2])
def test_a_far_row_reveals_all_that_was_booked(directions):
    assert privacy_loss([50.0, -20.0, 5.0], directions) == pytest.approx(0.5)


def test_the_second_moment_has_the_noise_that_its_threshold_assumes():
    centre = torch.zeros(400, dtype=torch.float64)
    moment = release_second_moment(torch.zeros(10, 400), centre, 1.0, 3.0, SecretRandom((0,)))
    assert_spread(moment[tuple(torch.triu_indices(400, 400, 1))], 3.0 / 10 / math.sqrt(2))
    assert float(torch.linalg.eigvalsh(moment)[-1]) == pytest.approx(3.0 / 10 * math.sqrt(800), rel=0.05)


def test_it_centres_and_flattens_the_largest_directions():
    rotation = torch.linalg.qr(torch.randn(40, 40)).Q
    values = torch.randn(20_000, 40) * torch.tensor([4.0, 3.0, 2.0] + [1.0] * 37) @ rotation + 5
    whitened = whiten(values, sigma=1.0, bound=50.0, directions=5)(values)
    variances = torch.linalg.eigvalsh(whitened.T.cov())
    assert whitened.mean(dim=0).norm() < 0.15
    assert 0.75 < variances[0] < variances[-1] < 1.4  # the largest was 16


def test_directions_that_are_only_noise_are_left_alone():
    values = torch.randn(1000, 100) / 10
    whitening = whiten(values, sigma=2.0)
    torch.testing.assert_close(whitening(values), values - whitening.centre, atol=1e-3, rtol=0)


def test_on_a_few_alike_rows_its_centre_is_much_nearer_than_a_private_mean():
    values = torch.nn.functional.normalize(1 + 0.3 * torch.randn(300, 384))
    mean = private_mean(quiet_trainer(DPStrategy(2.5, unsafe_seed=0)), values, 1.0, 0.25)
    errors = [(centre - values.mean(dim=0)).norm() for centre in (whiten(values, sigma=2.5).centre, mean)]
    assert errors[0] < 0.6 * errors[1]


def test_rows_that_are_not_finite_have_no_say_and_the_input_is_kept():
    values = torch.tensor([[0.3, 0.4]] * 98 + [[math.nan, 1.0], [math.inf, 0.0]], dtype=torch.float64)
    before = values.clone()
    assert whiten(values, sigma=0.0).centre.tolist() == pytest.approx([0.3, 0.4], abs=1e-4)
    torch.testing.assert_close(values, before, equal_nan=True)


def test_it_costs_what_one_private_mean_costs():
    reports = []
    for release in (private_mean, private_whitening):
        trainer = quiet_trainer(DPStrategy(), [PrivacyBudget(2.0)])
        release(trainer, torch.randn(64, 4), 2.0, 0.3)
        trainer.fit(Validated(), loader())
        reports.append(trainer.strategy.report())
    assert reports[0] == reports[1]


class Whitened(Validated):
    def setup(self, stage):
        self.whitening = private_whitening(self.trainer, torch.randn(5000, 3) * torch.tensor([3, 1, 1]), 9.0, 0.2)


def test_a_resume_restores_it_and_spends_nothing_on_it():
    first, trainer = Whitened(), quiet_trainer()
    trainer.fit(first, loader())
    trainer.save_checkpoint("run.ckpt")
    second, resumed = Whitened(), quiet_trainer(max_epochs=2)
    resumed.fit(second, loader(), ckpt_path="run.ckpt")
    assert first.whitening.directions.any()
    assert all(map(torch.equal, first.whitening, second.whitening))
    assert resumed.strategy.report().private_means == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("bound", 0), ("budget_share", 1), ("directions", -1), ("values", torch.ones(4)), ("values", torch.ones(2, 9000))],
)
def test_a_nonsense_argument_is_named_and_costs_nothing(name, value):
    trainer = quiet_trainer()
    with pytest.raises(PrivacyError, match=f"`{name}` (must|has)"):
        private_whitening(trainer, **{"values": torch.ones(4, 2), "bound": 1.0, "budget_share": 0.1, name: value})
    assert trainer.strategy.report().private_means == 0
