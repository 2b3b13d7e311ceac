"""A plain torch loop and a Fabric one train as `Trainer.fit` does."""

import copy
import subprocess
import sys

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Accuracy

from lightning_dp import (
    AdaptiveClipping,
    DatasetLedger,
    DPStrategy,
    InitialClipNorm,
    NoiseSchedule,
    PrivacyBudget,
    PrivacyError,
    PrivacyReport,
    PrivacyUnits,
    PrivateLoop,
    PrivateMetric,
)
from tests.helpers import Task, classify, mlp, quiet_trainer, table


def loop_for(net, rows=None, epochs=2, **options):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    loader = DataLoader(rows or table(), 16)
    return PrivateLoop(net, optimizer, loader, lambda batch: classify(net, batch), epochs, **options)


def run(loop):
    for _ in loop:
        loop.optimizer.step()
    return loop.report()


def weights(net):
    return nn.utils.parameters_to_vector(net.parameters())


CASES = {
    "plain": lambda: (table(), []),
    "people": lambda: (PrivacyUnits(table(), [row // 2 for row in range(64)]), []),
    "callbacks": lambda: (table(), [AdaptiveClipping(), NoiseSchedule(lambda step, steps: 2 - step / steps)]),
    "estimated clip norm": lambda: (table(400), [InitialClipNorm(budget_share=0.4)]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("with_fabric", [False, True], ids=["torch", "Fabric"])
def test_the_update_and_epsilon_are_those_of_a_trainer(case, with_fabric):
    (rows, callbacks), net = case(), nn.Sequential(nn.Dropout(0.2), mlp())
    task = Task(copy.deepcopy(net), lr=0.1)
    trainer = quiet_trainer(DPStrategy(unsafe_seed=3), [PrivacyBudget(3.0), *callbacks], max_epochs=2)
    trainer.fit(task, DataLoader(rows, 16))

    start, model, optimizer = weights(net), net, torch.optim.SGD(net.parameters(), lr=0.1)
    if with_fabric:
        model, optimizer = L.Fabric(accelerator="cpu").setup(net, optimizer)
    options = {"epsilon": 3.0, "callbacks": callbacks, "unsafe_seed": 3}
    report = run(
        PrivateLoop(model, optimizer, DataLoader(rows, 16), lambda batch: classify(model, batch), 2, **options)
    )
    assert not torch.equal(weights(net), start)
    torch.testing.assert_close(weights(net), weights(task.net))
    assert report == trainer.strategy.report()


def test_fabrics_mixed_precision_keeps_the_fast_route():
    net = mlp()
    fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    loader = fabric.setup_dataloaders(DataLoader(table(), 16))
    assert run(PrivateLoop(model, optimizer, loader, lambda batch: classify(model, batch), 1, epsilon=3.0)).steps == 4


def test_it_imports_no_lightning():
    script = """
import sys, torch
from lightning_dp import PrivateLoop
net = torch.nn.Linear(1, 1)
loader = torch.utils.data.DataLoader(torch.randn(8, 1), 4)
steps = list(PrivateLoop(net, torch.optim.SGD(net.parameters()), loader, lambda x: net(x).sum(), 1, epsilon=1.0))
assert steps == [1, 2] and "lightning" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_the_loss_writes_is_undone():
    net = mlp()
    net.seen = []
    loop = loop_for(net, noise_multiplier=1.0)
    loop.loss = lambda batch: net.seen.append(batch[0]) or classify(net, batch)
    run(loop)
    assert len(net.seen) == 8
    assert all(value.isnan().all() for value in net.seen)


def test_a_resume_counts_the_steps_that_a_crash_lost():
    net, rows = mlp(), table()
    loop = loop_for(net, rows, epsilon=3.0, journal="journal")
    for step in loop:
        loop.optimizer.step()
        if step == 3:
            torch.save({"weights": net.state_dict(), **loop.state_dict()}, "saved.pt")
        if step == 5:
            break
    stated = PrivacyReport.from_checkpoint("saved.pt")
    assert (stated.steps, round(stated.epsilon, 1)) == (3, 3.0)

    resumed = loop_for(mlp(), rows, epsilon=3.0, journal="journal")
    resumed.model.load_state_dict((saved := torch.load("saved.pt"))["weights"])
    resumed.load_state_dict(saved)
    assert list(resumed) == [6, 7, 8]
    assert 2.98 < resumed.report().epsilon <= 3


def test_leaving_early_states_the_whole_plan():
    loop = loop_for(mlp(), epsilon=3.0)
    for _ in loop:
        break
    assert (loop.report().steps, round(loop.report().epsilon, 1)) == (1, 3.0)


def test_a_budget_halts_it_and_is_charged_to_the_datasets_ledger():
    ledger = DatasetLedger.create("ledger.json", epsilon=10.0, delta=1e-4)
    report = run(loop_for(mlp(), epochs=50, noise_multiplier=2.0, callbacks=[PrivacyBudget(2.0, ledger="ledger.json")]))
    assert 0 < report.steps < 200
    assert ledger.statement().spent.epsilon == pytest.approx(report.epsilon, rel=1e-3)


def test_a_second_loop_counts_the_first():
    net = mlp()
    run(loop_for(net, epsilon=3.0))
    with pytest.raises(PrivacyError, match="Earlier training"):
        run(loop_for(net, epsilon=3.0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 1.0, "callbacks": [PrivacyBudget(2.0)]}, "Keep one"),
        ({"callbacks": [PrivateMetric(Accuracy("binary"))]}, "need a Trainer"),
        ({"callbacks": [L.Callback()]}, "needs a Trainer"),
        ({"delta": 1e-5}, "Give `epsilon`"),
        ({}, "no `noise_multiplier`"),
    ],
)
def test_what_cannot_work_is_refused_before_step_1(options, cause):
    with pytest.raises(PrivacyError, match=cause):
        next(iter(loop_for(mlp(), **options)))


def test_a_leftover_backward_is_refused():
    loop = loop_for(net := mlp(), epsilon=3.0)
    steps = iter(loop)
    next(steps)
    with pytest.raises(PrivacyError, match="calls `backward`"):
        classify(net, table().tensors).backward()
    steps.close()
    classify(net, table().tensors).backward()
