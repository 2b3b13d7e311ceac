"""One record holds a marker. Nothing that outlives a step may depend on it, the noised gradient aside."""

import collections
import contextlib
import math
import re
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp import DPStrategy, PerSampleGradients, PrivacyError
from lightning_dp.engine.withheld import placeholder
from tests.helpers import FALLS_BACK, quiet_trainer

MARKER = 7_654_321
MODES = ["auto", "one_by_one"]


def records(position):
    marked = {"x": torch.full((2,), float(MARKER)), "id": MARKER, "name": f"patient {MARKER}"}
    return [marked if row == position else {"x": torch.ones(2), "id": row, "name": f"p{row}"} for row in range(4)]


def traces(value, seen):
    """The text of everything that can be reached from a value."""
    if id(value) in seen or isinstance(value, L.Trainer | type):
        return
    seen[id(value)] = value
    if isinstance(value, torch.Tensor | np.ndarray):
        yield repr(value.tolist())
        yield from traces(getattr(value, "__dict__", None), seen)
    elif isinstance(value, dict):
        yield from (text for pair in value.items() for part in pair for text in traces(part, seen))
    elif isinstance(value, list | tuple | set | collections.deque):
        yield from (text for part in value for text in traces(part, seen))
    elif hasattr(value, "__dict__"):
        yield from traces(vars(value), seen)
    else:
        yield repr(value)


def has_marker(*values):
    return any(re.search(rf"(?<![\d.]){MARKER}(?!\d)", text) for text in traces(values, {}))


class Meter:
    def __init__(self):
        self.largest = 0

    def __call__(self, value):
        self.largest = value


class Leaky(L.LightningModule):
    """Does with its batch what modules commonly do."""

    def __init__(self, more=None):
        super().__init__()
        self.net, self.more = nn.Linear(2, 1), more
        self.largest = torchmetrics.MaxMetric()
        self.largest.persistent(True)
        self.unregistered = {"largest": torchmetrics.MaxMetric()}
        self.outputs, self.history, self.meter = [], collections.defaultdict(list), Meter()
        self.recent = collections.deque([0.0] * 2000, maxlen=2000)
        self.by_name, self.names, self.array = {}, set(range(2000)), np.zeros(2)
        self.scratch, self.pair = torch.zeros(()), ([], [])
        self.register_buffer("statistic", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        value = batch["x"].max()
        self.log("value", value, on_step=True, on_epoch=True, prog_bar=True, batch_size=1)
        self.log_dict({"id": batch["id"].max().float()}, batch_size=1)
        self.logger.log_metrics({"direct": value})
        self.largest(value)
        self.unregistered["largest"].update(value)
        self.outputs.append({"value": value.item(), "names": batch["name"]})
        self.history["value"].append(value)
        self.recent.append(value)
        self.pair[1].append(value)
        self.meter(value)
        self.last_batch = batch
        if self.more:
            self.more(self, batch)
        return {"loss": self.net(batch["x"]).mean(), "value": value, "names": batch["name"]}

    def on_train_epoch_end(self):
        self.log("largest", self.largest.compute())
        self.log("unregistered", self.unregistered["largest"].compute())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = [self.outputs, dict(self.history), self.by_name]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Spy(L.Callback):
    def __init__(self):
        self.found = False

    def look(self, trainer, module, *arguments):
        metrics = trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics
        self.found |= has_marker(module, arguments, metrics, [p.grad for p in module.parameters()])

    on_train_batch_start = on_before_backward = on_after_backward = on_train_batch_end = on_train_end = look

    def on_exception(self, trainer, module, exception):
        self.look(trainer, module, str(exception))


def leaves_a_trace(module, position, mode, raises=None, **strategy):
    spy, saver = Spy(), ModelCheckpoint("out", "{value}-{largest}")
    callbacks = [spy, saver, PerSampleGradients(mode)]
    options = {"logger": CSVLogger("out"), "log_every_n_steps": 1, "enable_checkpointing": True}
    trainer = quiet_trainer(DPStrategy(0.0, **strategy), callbacks, **options)
    with warnings.catch_warnings(record=True) as caught, raises or contextlib.nullcontext():
        warnings.simplefilter("always")
        trainer.fit(module, DataLoader(records(position), batch_size=4))
    trainer.save_checkpoint("out/final.ckpt")
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    contents = [torch.load(path, weights_only=False) if path.suffix == ".ckpt" else path.read_text() for path in files]
    said = [str(warning.message) for warning in caught]
    return spy.found or has_marker(module, contents, list(map(str, files)), said), " ".join(said)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("mode", MODES)
def test_a_marked_record_leaves_no_trace(mode, position):
    module = Leaky()
    found, said = leaves_a_trace(module, position, mode)
    assert not found
    assert FALLS_BACK not in said
    assert said.count("are withheld") == 1


def test_the_search_finds_the_marker_in_raw_metrics():
    assert leaves_a_trace(Leaky(), 3, "auto", log_raw_metrics=True)[0]


def in_python(module, batch):
    module.by_name[batch["name"][0]] = 1
    module.names.add(batch["name"][0])
    module.array[0] = float(batch["x"].max())
    module.scratch.copy_(batch["x"].max())


@pytest.mark.parametrize("mode", MODES)
def test_values_that_python_has_seen_leave_no_trace_in_keys_sets_or_arrays(mode):
    module = Leaky(in_python)
    assert not leaves_a_trace(module, 3, mode)[0]
    assert (module.by_name, module.names) == ({}, set(range(2000)))


@pytest.mark.parametrize("mode", MODES)
def test_the_place_that_is_written_to_does_not_reveal_a_record(mode):
    def count(module, batch):
        module.by_name[int(batch["id"][0]) == MARKER] += 1

    module = Leaky(count)
    module.by_name = {False: 0, True: 0}
    leaves_a_trace(module, 3, mode)
    assert not any(map(math.isnan, module.by_name.values()))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("mode", MODES)
def test_an_exception_leaves_no_trace(mode, error):
    def crash(module, batch):
        if batch["id"].max() == MARKER:
            raise error("crash")

    module = Leaky(crash)
    assert not leaves_a_trace(module, 3, mode, pytest.raises(error if error is RuntimeError else SystemExit))[0]
    assert all(parameter.grad is None and not vars(parameter) for parameter in module.parameters())
    assert not {"log", "log_dict", "_on_before_batch_transfer"} & vars(module).keys()


@pytest.mark.parametrize(
    "write",
    [
        lambda module, batch: module.statistic.copy_(batch["x"].max()),
        lambda module, batch: module.statistic.data.copy_(batch["x"].max()),
        lambda module, batch: setattr(module, "statistic", batch["x"].max()),
    ],
    ids=["in place", "through data", "assigned"],
)
@pytest.mark.parametrize("mode", MODES)
def test_a_buffer_written_from_data_is_refused_and_left_as_it_was(mode, write):
    module = Leaky(write)
    assert not leaves_a_trace(module, 0, mode, pytest.raises(PrivacyError, match="`statistic`"))[0]
    assert module.statistic == 0


@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda kept, value: kept.numpy().fill(float(value))])
def test_nothing_can_be_written_into_a_placeholder(write):
    kept = placeholder()
    write(kept, torch.tensor(float(MARKER)))
    assert not has_marker(kept)
