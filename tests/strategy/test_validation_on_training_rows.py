"""While ε is finite, no exact validation or test sees a row that is trained on."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_dp import DPStrategy, PrivacyError, PrivateMetric
from tests.helpers import quiet_trainer, table
from tests.strategy.helpers import Validated, loader

CAUSE = "data has .*trained on"


def copies(train):
    return DataLoader(TensorDataset(*(tensor[:20].clone() for tensor in train.dataset.tensors)), 8)


class Counting(Validated):
    batches = 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches += 1

    test_step = validation_step


class Data(L.LightningDataModule):
    def __init__(self, train, validation):
        super().__init__()
        self.train, self.validation = train, validation

    def train_dataloader(self):
        return self.train()

    def val_dataloader(self):
        return self.validation()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_sanity_val_steps": 0}, {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2, "max_epochs": 2}],
)
def test_a_fit_that_waits_for_it_is_refused_before_the_sanity_check_and_step_1(options):
    trainer, model, train = quiet_trainer(callbacks=[EarlyStopping("val_loss")], **options), Counting(), loader()
    with pytest.raises(PrivacyError, match=CAUSE):
        trainer.fit(model, datamodule=Data(lambda: train, lambda: {"copied": copies(train), "held out": loader()}))
    assert (model.batches, trainer.strategy.report().epsilon) == (0, 0)


def test_any_other_fit_skips_just_that_loader():
    model, train = Counting(), loader()
    with pytest.warns(UserWarning, match=CAUSE):
        quiet_trainer(num_sanity_val_steps=0).fit(model, train, [copies(train), loader(16)])
    assert model.batches == 1


def test_lightnings_demo_model_trains_although_its_loaders_draw_the_same_rows():
    trainer = quiet_trainer(max_steps=2)
    with pytest.warns(UserWarning, match=CAUSE):
        trainer.fit(BoringModel())
    assert trainer.strategy.report().steps == 2


def test_a_reloaded_loader_is_checked_again():
    trainer, model, train = quiet_trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1), Counting(), loader()
    data = Data(lambda: train, lambda: train if trainer.current_epoch else loader(16))
    with pytest.warns(UserWarning, match=CAUSE):
        trainer.fit(model, datamodule=data)
    assert model.batches == 2


@pytest.mark.parametrize("method", ["validate", "test"])
def test_it_is_skipped_after_the_fit_too(method):
    trainer, model, train = quiet_trainer(), Counting(), loader()
    trainer.fit(model, train)
    getattr(trainer, method)(model, loader(16), verbose=False)
    with pytest.warns(UserWarning, match=CAUSE):
        assert getattr(trainer, method)(model, DataLoader(train.dataset, 4)) == []
    assert model.batches == 1


def test_hooks_that_split_at_random_get_the_split_that_lightning_gives_them():
    rows, model = table(), Counting()
    halves = [lambda side=side: DataLoader(random_split(rows, [32, 32])[side], 16) for side in (0, 1)]
    quiet_trainer().fit(model, datamodule=Data(*halves))
    assert model.batches == 4


@pytest.mark.parametrize("options", [{"noise_multiplier": 0.0}, {"noise_multiplier": 1.0, "log_raw_metrics": True}])
def test_it_runs_where_the_report_promises_nothing_of_it(options):
    model, train = Counting(), loader()
    quiet_trainer(DPStrategy(**options)).fit(model, train, train)
    assert model.batches == 6


def test_a_private_metric_may_measure_training_rows():
    trainer, train = quiet_trainer(callbacks=[PrivateMetric("loss", loss_bound=3.0)]), loader()
    with pytest.warns(UserWarning, match="validation loop is off"):
        trainer.fit(Validated(), train, train)
    assert torch.isfinite(trainer.callback_metrics["private_val_loss"])
