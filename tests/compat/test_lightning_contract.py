"""The installed Lightning behaves as `_compat` relies on. These use an ordinary Trainer, with no privacy."""

import contextlib
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils.data import DataLoader

from lightning_dp._compat import lightning_internals as compat
from lightning_dp._compat import lightning_logs
from lightning_dp.provenance import ledgers_of
from tests.helpers import Task, mlp, quiet_trainer, table


class Logging(Task):
    def __init__(self):
        super().__init__(mlp(), lr=0.1)
        self.save_hyperparameters({"width": 8})

    def training_step(self, batch, batch_idx):
        self.log("score", 1.0, prog_bar=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        pass


def plain_trainer(*callbacks, **options):
    return quiet_trainer(options.pop("strategy", "auto"), callbacks, **options)


def loader():
    return DataLoader(table(10), batch_size=2)


def test_a_strategy_can_tell_the_train_loader_even_during_the_sanity_check():
    seen, train, held_out = [], loader(), loader()

    class Noting(SingleDeviceStrategy):
        def process_dataloader(self, dataloader):
            seen.append(compat.is_processing_train_loader() and compat.train_loader_before_sampler_injection())
            return dataloader

    early = LambdaCallback(on_sanity_check_start=lambda trainer, _: compat.set_up_train_loader(trainer))
    trainer = plain_trainer(early, strategy=Noting())
    trainer.fit(Logging(), train, held_out)
    assert seen in ([train, False], [False, train])
    assert compat.validation_loaders_as_given(trainer) == [held_out]
    with pytest.raises(RuntimeError, match="relies on"):
        compat.is_processing_train_loader()


@pytest.mark.parametrize(("devices", "expected"), [("auto", False), (1, True)])
def test_a_strategy_can_tell_whether_devices_were_chosen(devices, expected):
    seen = []

    class Noting(SingleDeviceStrategy):
        parallel_devices = property(lambda _: None, lambda *_: seen.append(compat.devices_were_chosen()))

    plain_trainer(strategy=Noting(), devices=devices)
    assert seen == [expected]


def test_hooks_can_tell_where_they_run_and_what_will_be_restored():
    seen = []

    class Noting(Logging):
        def prepare_data(self):
            seen.append((compat.is_running(self.trainer), compat.is_running_everywhere(self.trainer)))

        def setup(self, stage):
            seen.append(compat.is_running_everywhere(self.trainer))
            seen.append((compat.checkpoint_to_restore(self.trainer), compat.loads_weights_only()))

    first, second = plain_trainer(), plain_trainer()
    first.fit(Logging(), loader())
    first.save_checkpoint("saved.ckpt")
    second.fit(Noting(), loader(), ckpt_path="saved.ckpt", weights_only=False)
    assert seen == [(True, False), True, ("saved.ckpt", False)]
    assert (compat.is_running(second), compat.checkpoint_to_restore(second)) == (False, None)
    second.ckpt_path = "chosen.ckpt"
    assert compat.checkpoint_to_restore(second) == "chosen.ckpt"


def test_steps_are_counted_as_lightning_takes_them():
    planned, accumulating, last = [], [], []
    noting = LambdaCallback(
        on_train_start=lambda trainer, _: planned.extend([compat.steps_per_epoch(trainer), compat.steps_left(trainer)]),
        on_before_backward=lambda trainer, *_: accumulating.append(compat.accumulates(trainer)),
        on_train_batch_end=lambda trainer, *_: last.append(compat.is_last_step(trainer)),
    )
    trainer, other = plain_trainer(noting, max_epochs=2, accumulate_grad_batches=2), plain_trainer()
    trainer.fit(Logging(), loader())
    assert planned == [3, trainer.global_step]
    assert accumulating == [True, False, True, False, False] * 2
    assert last == [False] * 9 + [True]
    compat.copy_progress(trainer, other)
    assert other.current_epoch == 2
    assert other.fit_loop.epoch_loop._batches_that_stepped == 6


def test_a_fit_can_stop_before_its_minimums():
    with contextlib.ExitStack() as stack:
        stop = LambdaCallback(on_train_batch_end=lambda trainer, *_: compat.stop_regardless_of_minimums(trainer, stack))
        trainer = plain_trainer(stop, min_epochs=2, min_steps=7, max_epochs=3)
        trainer.fit(Logging(), loader())
    assert (trainer.global_step, trainer.min_epochs, trainer.min_steps) == (1, 2, 7)


def test_one_batch_can_be_spared_from_the_transfer_hook():
    hooked, batches = [], list(loader())

    class Hooked(Logging):
        def on_train_start(self):
            compat.spare_from_batch_hook(self, batches[0])

        def on_before_batch_transfer(self, batch, dataloader_idx):
            hooked.append(batch)
            return batch

    trainer = plain_trainer(strategy=SingleDeviceStrategy())
    trainer.precision_plugin.convert_input = lambda batch: batch
    trainer.fit(Hooked(), iter(batches))
    assert len(hooked) == len(batches) - 1
    assert compat.batch_hook(trainer, "on_before_batch_transfer")
    assert compat.batch_hook(trainer, "on_after_batch_transfer") is None


def test_settings_are_where_they_are_read():
    stopping, module = EarlyStopping("score"), Logging()
    trainer = plain_trainer(stopping, fast_dev_run=True, inference_mode=False)
    assert compat.monitors(trainer) == [(stopping, "score")]
    assert (compat.option(trainer, "fast_dev_run"), compat.uses_inference_mode(trainer)) == (True, False)
    assert (compat.datamodule(trainer), compat.requeue_signal(trainer)) == (None, None)
    assert compat.requeue_signal(plain_trainer(plugins=[SLURMEnvironment(requeue_signal=10)])) == 10
    assert lightning_logs.saves_every_n_steps(ModelCheckpoint(every_n_train_steps=3)) == 3
    assert vars(module).keys() >= compat.MODULE_RECORDS
    with compat.with_trainer(module, trainer):
        assert module.trainer is trainer
    compat.set_root_folder(trainer, "elsewhere")
    compat.set_root_device(trainer.strategy, torch.device("meta"))
    assert (trainer.default_root_dir, trainer.strategy.root_device.type) == ("elsewhere", "meta")


def test_a_launch_can_be_wrapped(monkeypatch):
    monkeypatch.setattr(compat.AroundLaunch, "launch", lambda *_, trainer, **__: launches.append(trainer))
    trainer = plain_trainer(strategy=compat.AroundLaunch(start_method="spawn"), devices=2)
    assert list(map(compat.spawns_processes, [trainer.strategy, DDPStrategy(), SingleDeviceStrategy()])) == [1, 0, 0]
    launches = []
    trainer.fit(Logging(), loader())
    assert launches == [trainer]


def test_logged_values_can_be_intercepted():
    trainer, module, names = plain_trainer(logger=CSVLogger("logs")), Logging(), []
    with lightning_logs.wrap_training_log(trainer, lambda log, hook, name, value, **_: names.append((hook, name))):
        trainer.fit(module, loader())
    assert names == [("training_step", "score")] * 5
    assert not trainer.callback_metrics
    with lightning_logs.redirect_module_log(module, names.append), lightning_logs.silence_loggers(trainer):
        module.log("one", 1.0)
        module.log_dict({"two": 2.0})
        assert not isinstance(module.logger, CSVLogger)
    assert names[-2:] == ["one", "two"]
    shown = (trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics)
    assert list(map(id, compat.latest_metrics(trainer))) == list(map(id, shown))


def test_hyperparameters_can_be_intercepted():
    logger, logged, saves = CSVLogger("logs"), [], []
    with lightning_logs.wrap_hyperparameter_log(logger, lambda _, values: logged.append(dict(values)), saves.append):
        plain_trainer(logger=logger).fit(Logging(), loader())
    assert logged == [{"width": 8}]
    assert saves


def test_monitoring_callbacks_act_through_the_wrapped_methods_without_validation():
    stopping, saving, calls = EarlyStopping("score"), ModelCheckpoint(monitor="score"), []

    def noting(name):
        return lambda original, *args: calls.append(name) or original(*args)

    trainer = plain_trainer(stopping, saving, enable_checkpointing=True, check_val_every_n_epoch=5)
    with (
        lightning_logs.wrap_stopping_check(stopping, noting("check")),
        lightning_logs.wrap_best_checkpoint(saving, noting("save"), noting("compare")),
        lightning_logs.check_at_epoch_end(stopping),
        lightning_logs.check_at_epoch_end(saving),
    ):
        trainer.fit(Logging(), loader())
    assert calls == ["check", "save", "compare"]


def test_both_ways_of_loading_weights_are_seen():
    trainer, restored = plain_trainer(), Logging()
    trainer.fit(Logging(), loader())
    trainer.save_checkpoint("saved.ckpt")
    checkpoint = torch.load("saved.ckpt", weights_only=False)
    # With new values, only the act of loading can show that the weights were trained.
    checkpoint["state_dict"] = Logging().state_dict()
    torch.save(checkpoint, "saved.ckpt")
    plain_trainer().validate(restored, loader(), ckpt_path="saved.ckpt", verbose=False, weights_only=False)
    assert ledgers_of(restored)
    assert ledgers_of(Logging.load_from_checkpoint("saved.ckpt", weights_only=False))
    assert not ledgers_of(Logging())


def test_lightning_is_patched_when_it_is_imported_and_is_not_imported_before():
    script = """
import sys
import lightning_dp.provenance, lightning_dp.guards.no_harm.public_state, lightning_dp.guards.startup.routes
import lightning_dp.guards.startup.carried_state, lightning_dp.guards.startup.loss
assert "lightning" not in sys.modules
import lightning
assert "lightning_dp._compat.lightning_patches" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
