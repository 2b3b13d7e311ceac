"""`LearningRate` gives the optimizer the rates that torch's own schedulers would."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from lightning_dp import LearningRate, PrivacyError
from tests.helpers import Task, mlp, quiet_trainer, table

STEPS = 8


class Recording(torch.optim.SGD):
    def step(self, closure):
        self.used.append(self.param_groups[0]["lr"])
        return super().step(closure)


class Scheduled(Task):
    def __init__(self, scheduler):
        super().__init__(mlp())
        self.scheduler, self.used = scheduler, []

    def configure_optimizers(self):
        optimizer = Recording(self.parameters(), lr=0.1)
        optimizer.used = self.used
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler(optimizer), "interval": "step"}}


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], STEPS)


def rates(scheduler, callback, **options):
    module = Scheduled(scheduler)
    trainer = quiet_trainer(callbacks=[callback], **{"max_steps": STEPS} | options)
    trainer.fit(module, DataLoader(table(), 16))
    return module.used


def expected(scheduler, first):
    optimizer = torch.optim.SGD(mlp().parameters(), lr=first)
    schedule, seen = scheduler(optimizer), []
    for _ in range(STEPS):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return pytest.approx(seen)


@pytest.mark.parametrize("own", [halving, one_cycle])
def test_the_factor_scales_a_modules_own_schedule(own):
    torch.optim.SGD(mlp().parameters())  # from now on, the parent's `step` runs hooks too
    assert rates(own, LearningRate(3.0), accumulate_grad_batches=2) == expected(own, 0.3)


@pytest.mark.parametrize("own", [halving, one_cycle])
@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS)),
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)),
        ("constant", lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0)),
    ],
)
def test_a_named_schedule_replaces_the_modules_own(own, name, oracle):
    assert rates(own, LearningRate(2.0, name)) == expected(oracle, 0.2)


@pytest.mark.parametrize("schedule", ["own", "cosine"])
def test_a_resumed_run_goes_on_at_the_same_rates(schedule):
    first = quiet_trainer(callbacks=[LearningRate(3.0, schedule)], max_steps=4)
    first.fit(Scheduled(halving), DataLoader(table(), 16))
    first.save_checkpoint("half.ckpt")
    module = Scheduled(halving)
    second = quiet_trainer(callbacks=[LearningRate(3.0, schedule)], max_steps=STEPS)
    second.fit(module, DataLoader(table(), 16), ckpt_path="half.ckpt")
    assert module.used == pytest.approx(rates(halving, LearningRate(3.0, schedule))[4:])


def test_a_falling_schedule_needs_an_end():
    with pytest.raises(PrivacyError, match="length"):
        rates(halving, LearningRate(schedule="cosine"), max_steps=-1, max_epochs=-1)
