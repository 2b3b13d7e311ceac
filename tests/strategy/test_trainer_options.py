import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy, PrivacyBudget
from tests.helpers import Gradients, Task, assert_exact, clipped_sum, mlp, quiet_trainer, relative_error, table
from tests.strategy.helpers import Validated, loader
from tests.strategy.test_usual_modules import Usual


class Scheduled(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler, "interval": "step"}}


@pytest.mark.parametrize(("batch_size", "accumulation", "physical"), [(16, 1, 3), (4, 4, None), (8, 2, 1)])
def test_the_update_is_the_same_however_a_batch_is_split(batch_size, accumulation, physical):
    def run(batch_size, accumulation, physical):
        torch.manual_seed(0)
        task, strategy = Scheduled(), DPStrategy(1.0, max_physical_batch_size=physical, unsafe_seed=0)
        trainer = quiet_trainer(strategy, max_epochs=2, accumulate_grad_batches=accumulation)
        trainer.fit(task, loader(50, batch_size))
        assert trainer.global_step == task.scheduler.last_epoch == strategy.report().steps == 8
        assert strategy.report().sample_rate == 16 / 50
        return nn.utils.parameters_to_vector(task.parameters()).detach()

    assert relative_error(run(batch_size, accumulation, physical), run(16, 1, None)) < 1e-5


def test_trainer_clipping_comes_after_the_noise():
    task = Task(mlp(), lr=1.0)
    before = nn.utils.parameters_to_vector(task.parameters()).detach()
    quiet_trainer(DPStrategy(100.0), max_steps=1, gradient_clip_val=0.5).fit(task, loader())
    assert (nn.utils.parameters_to_vector(task.parameters()) - before).norm().item() == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_hooks_only_ever_see_the_noised_gradient(accumulation):
    norms = []

    class Watch(L.Callback):
        def look(self, trainer, module, *_):
            norms.extend(float(p.grad.norm()) for p in module.parameters() if p.grad is not None)

        on_train_batch_start = on_before_zero_grad = on_before_backward = on_after_backward = look
        on_before_optimizer_step = on_train_batch_end = on_train_end = look

    task = Task(mlp())
    quiet_trainer(DPStrategy(1e7), [Watch()], accumulate_grad_batches=accumulation).fit(task, loader())
    assert min(norms) > 100  # a raw gradient here is below 2
    assert not any(vars(parameter) for parameter in task.parameters())


def test_a_non_finite_record_counts_as_zero():
    x, y = table(12).tensors
    x[0, 0], x[5, 1] = torch.nan, torch.inf
    assert_exact(Task(mlp()), TensorDataset(x, y))


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-12), ("bf16-mixed", 3e-2)])
def test_other_precisions_are_exact_to_their_rounding(precision, tolerance):
    assert_exact(Task(nn.Linear(4, 3)), table(12), precision=precision, tolerance=tolerance)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_epochs": 2, "limit_train_batches": 3}, 6),
        ({"max_epochs": 2, "limit_train_batches": 0.5}, 4),
        ({"max_epochs": 2, "limit_train_batches": 3, "accumulate_grad_batches": 2}, 4),
        ({"max_steps": 7}, 7),
        ({"max_steps": 7, "max_epochs": 1}, 4),
        ({"max_epochs": 5, "fast_dev_run": 2}, 2),
        ({"barebones": True}, 4),
        ({"profiler": "simple", "detect_anomaly": True}, 4),
    ],
    ids=str,
)
def test_calibration_uses_the_real_number_of_steps(options, steps):
    trainer = quiet_trainer(DPStrategy(accountant="rdp"), [PrivacyBudget(epsilon=3.0)], **options)
    trainer.fit(Validated(), loader(), loader(8))
    assert trainer.global_step == trainer.strategy.report().steps == steps
    assert 2.94 < trainer.strategy.report().epsilon <= 3


@pytest.mark.filterwarnings("ignore:Training metrics")
@pytest.mark.parametrize(
    "averaging",
    [lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None), callbacks.WeightAveraging],
    ids=["SWA", "EMA"],
)
def test_weight_averaging_runs(averaging):
    trainer = quiet_trainer(callbacks=[averaging()], max_epochs=3)
    trainer.fit(module := Usual(), loader(64, 32), loader(8))
    assert trainer.strategy.report().steps == 6
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.filterwarnings("ignore:Training metrics")
def test_a_module_can_be_copied_during_and_after_a_fit():
    copies = []

    class Copy(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            copies.extend([copy.deepcopy(module), pickle.loads(pickle.dumps(module))])

    quiet_trainer(callbacks=[Copy()]).fit(module := Usual(), loader(32, 32), loader(8))
    for twin in (*copies, copy.deepcopy(module), module):
        twin.accuracy.update(torch.tensor([0, 1, 2]), torch.tensor([0, 1, 2]))
        assert twin.accuracy.compute() == 1


def test_a_model_trains_without_privacy_as_usual_afterwards():
    task, rows, seen = Task(mlp()), table(8), Gradients()
    unclipped = clipped_sum(task, rows, clip=1e6)
    quiet_trainer("auto", [seen]).fit(task, DataLoader(rows, 8))
    assert relative_error(seen.steps[0] * 8, unclipped) < 1e-5
