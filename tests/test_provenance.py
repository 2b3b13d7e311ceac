"""ε follows the weights, however they reach a new strategy."""

import copy
import pickle
import subprocess
import sys

import lightning as L
import pytest
import torch
from torch import nn

from lightning_dp import (
    DistributedDPStrategy,
    DPStrategy,
    PrivacyBudget,
    PrivacyError,
    PrivacyReport,
    PrivacyUnits,
    private_mean,
)
from tests.accounting.helpers import composed
from tests.distributed.processes import start
from tests.helpers import Task, classify, mlp, quiet_trainer, table
from tests.strategy.helpers import Validated, loader

SIGMA = 2.0


def fit(model, *callbacks, sigma=SIGMA, data=None, checkpoint=None, epochs=1, **arguments):
    trainer = quiet_trainer(DPStrategy(sigma, **arguments), callbacks, max_epochs=epochs)
    trainer.fit(model, data or loader(), ckpt_path=checkpoint)
    return trainer


def loaded(trainer, weights_only=False):
    trainer.save_checkpoint("run.ckpt", weights_only=weights_only)
    return Validated.load_from_checkpoint("run.ckpt")


def given_the_state(model):
    new = Validated()
    new.load_state_dict(model.state_dict())
    return new


def nudged(model):
    """Its values are then unknown to this process, as they would be to another."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.01)
    return model


ROUTES = {
    "itself": lambda trainer, model: model,
    "deepcopy": lambda trainer, model: nudged(copy.deepcopy(model)),
    "pickle": lambda trainer, model: nudged(pickle.loads(pickle.dumps(model))),
    "load_from_checkpoint": lambda trainer, model: nudged(loaded(trainer)),
    "weights only": lambda trainer, model: nudged(loaded(trainer, weights_only=True)),
    "state_dict": lambda trainer, model: given_the_state(model),
    "one frozen layer": lambda trainer, model: Task(
        nn.Sequential(nudged(model.net[0]).requires_grad_(False), nn.Linear(8, 3)), lr=0.1
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_second_run_reports_both(route):
    model = Validated()
    report = fit(ROUTES[route](fit(model), model), sigma=3.0).strategy.report()
    assert report.epsilon == pytest.approx(composed([(SIGMA, 0.25)] * 4) + composed([(3.0, 0.25)] * 4), abs=0.02)
    assert (report.delta, report.earlier_runs, report.caveats) == (2e-5, 1, ())


@pytest.mark.parametrize("seed", [None, 0])
def test_each_run_of_a_chain_counts_once_in_reports_logs_and_checkpoints(seed):
    model = Validated()
    for _ in range(3):
        trainer = fit(model, unsafe_seed=seed)
    report = trainer.strategy.report()
    assert report.epsilon == pytest.approx(3 * composed([(SIGMA, 0.25)] * 4), abs=0.03)
    assert trainer.callback_metrics["privacy/epsilon"] == pytest.approx(report.epsilon)
    resumed = fit(loaded(trainer), checkpoint="run.ckpt", epochs=2, unsafe_seed=seed).strategy.report()
    assert PrivacyReport.from_checkpoint("run.ckpt") == report
    assert (resumed.steps, resumed.earlier_epsilon) == (8, report.earlier_epsilon)


def test_a_budget_is_the_total_of_all_runs():
    class Centred(Validated):
        def setup(self, stage):
            private_mean(self.trainer, torch.ones(64, 2), 2.0, 0.1)

    model = Centred()
    fit(model, PrivacyBudget(2.0, 1e-5), sigma=None)
    before = copy.deepcopy(model.state_dict())
    for budget in (PrivacyBudget(2.0), PrivacyBudget(3.0, 1e-5)):
        with pytest.raises(PrivacyError, match=r"PrivacyBudget\(epsilon=.*new_people=True"):
            fit(model, budget, sigma=None)
    torch.testing.assert_close(model.state_dict(), before)
    report = fit(model, PrivacyBudget(3.0, 3e-5), sigma=None).strategy.report()
    assert 2.98 < report.epsilon <= 3
    assert (report.delta, report.earlier_runs) == (pytest.approx(3e-5), 1)


def test_other_peoples_data_starts_at_zero_and_may_have_another_unit():
    model, people = Validated(), torch.utils.data.DataLoader(PrivacyUnits(table(128), torch.arange(128) // 2), 16)
    first = fit(model).strategy.report()
    with pytest.raises(PrivacyError, match="do not add up"):
        fit(model, data=people)
    assert fit(model, data=people, new_people=True).strategy.report().epsilon == first.epsilon


def test_a_copy_made_during_the_fit_counts_the_whole_plan():
    copies = []
    keep = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, m, *a: copies.append(copy.deepcopy(m)))
    first = fit(Validated(), keep).strategy.report()
    assert fit(copies[0]).strategy.report().earlier_epsilon == first.epsilon


def test_a_model_that_is_only_evaluated_is_not_saved_with_an_epsilon_of_zero():
    model, evaluator = Validated(), quiet_trainer()
    epsilon = fit(model).strategy.report().epsilon
    evaluator.validate(model, loader(), verbose=False)
    evaluator.save_checkpoint("again.ckpt")
    assert PrivacyReport.from_checkpoint("again.ckpt").epsilon == evaluator.strategy.report().epsilon == epsilon


def by_hand(model):
    classify(model.net, next(iter(loader()))).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("train", [by_hand, lambda model: quiet_trainer("auto").fit(model, loader())])
def test_earlier_training_without_privacy_is_stated(train):
    model = Validated()
    untrained = copy.deepcopy(model)
    train(model)
    assert fit(copy.deepcopy(model)).strategy.report().caveats == ("unaccounted_start",)
    assert fit(model, new_people=True).strategy.report().caveats == ()
    assert fit(untrained).strategy.report().caveats == ()


def test_private_values_keep_their_ledger_in_a_model_that_had_a_plain_optimizer():
    private, plain = fit(Validated()).lightning_module, Validated()
    by_hand(plain)
    plain.load_state_dict(private.state_dict())
    assert fit(plain).strategy.report().earlier_runs == 1


def fit_twice_in_forked_processes():
    model = Validated()
    for earlier_runs in range(2):
        trainer = quiet_trainer(DistributedDPStrategy(SIGMA, start_method="fork"), devices=2)
        trainer.fit(model, loader())
        assert trainer.strategy.report().earlier_runs == earlier_runs


def test_the_ledger_comes_back_with_weights_that_other_processes_trained():
    process = start(fit_twice_in_forked_processes)
    process.join(90)
    process.kill()
    assert process.exitcode == 0


def test_a_trained_model_stands_alone_and_a_seeded_one_repeats():
    net = mlp()
    first, second = (fit(Validated(copy.deepcopy(net)), unsafe_seed=0).lightning_module.net for _ in range(2))
    assert b"lightning_dp" not in pickle.dumps(first)
    assert first.state_dict().keys() == net.state_dict().keys()
    assert first[0]._privacy_ledgers == second[0]._privacy_ledgers


def test_a_new_process_that_loads_before_it_names_the_strategy_finds_the_ledger():
    fit(Validated()).save_checkpoint("run.ckpt")
    script = """
import lightning_dp, lightning
model = lightning.LightningModule.load_from_checkpoint("run.ckpt", strict=False)
from lightning_dp.provenance import ledgers_of
assert [ledger.steps for ledger in ledgers_of(model)] == [4]
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_a_strategy_whose_copy_trained_never_reports_zero():
    def train(strategy):
        quiet_trainer(strategy).fit(Validated(), loader())
        return strategy

    original, sent = DPStrategy(SIGMA), DPStrategy(SIGMA)
    assert train(copy.deepcopy(original)).report() == original.report()
    assert train(copy.deepcopy(original)).report().steps == 4
    train(pickle.loads(pickle.dumps(sent)))
    for strategy in (original, sent):
        with pytest.raises(PrivacyError, match="was copied"):
            strategy.report()
