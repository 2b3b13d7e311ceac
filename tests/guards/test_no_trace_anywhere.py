"""Two runs on different data, with one seed and a loss of zero, leave the same values everywhere."""

import array
import collections
import dataclasses
import itertools
import random
import types
import warnings
from pathlib import Path
from tempfile import mkdtemp

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_dp import DPStrategy, PerSampleGradients, PrivacyError
from tests.helpers import quiet_trainer


def records(seed):
    """They differ in values, labels, names and lengths. With seed 1, the first is far longer than any other."""
    draws = torch.Generator().manual_seed(seed)
    lengths = [137, *[4, 7, 3] * 4][:12] if seed else [5] * 12
    return [
        (torch.randn(length, 3, generator=draws), (row * seed) % 3, f"patient {seed}-{row}")
        for row, length in enumerate(lengths)
    ]


def collate(items):
    series, labels, names = zip(*items, strict=True)
    return pad_sequence(series, batch_first=True), torch.tensor(labels), names


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object = None


class Plain:
    def __init__(self, inner=None):
        self.inner = inner


def counter():
    inner = None

    def write(value):
        nonlocal inner
        inner = value

    return write


def with_class_attribute():
    return type("Shared", (), {"inner": []})()


def number(value):
    return float(value if isinstance(value, int | float | torch.Tensor) else len(value))


def set_item(key):
    return lambda store, value: store.__setitem__(key, number(value))


#: How to make a store of some size, and how to write a value to it.
STORES = {
    "attribute": (lambda size: Plain(), lambda store, value: setattr(store, "inner", value)),
    "new attribute": (lambda size: Plain(), lambda store, value: setattr(store, f"at{number(value):.0f}", 1)),
    "slot": (lambda size: Slotted(), lambda store, value: setattr(store, "inner", value)),
    "closure": (lambda size: counter(), lambda store, value: store(value)),
    "class": (lambda size: with_class_attribute(), lambda store, value: store.inner.append(value)),
    "append": (lambda size: [0.0] * size, list.append),
    "list item": (lambda size: [0.0] * size, lambda store, value: store.__setitem__(-1, value)),
    "list index": (lambda size: [0] * size, lambda store, value: store.__setitem__(int(number(value)) % 3, 1)),
    "order": (lambda size: list(range(size)), lambda store, value: store.sort(key=lambda i: abs(i - number(value)))),
    "dict value": (lambda size: dict.fromkeys(range(size)), lambda store, value: store.update({1: value})),
    "dict key": (lambda size: dict.fromkeys(range(size)), lambda store, value: store.update({number(value): 1})),
    "deletion": (lambda size: dict.fromkeys(range(size)), lambda store, value: store.pop(int(number(value)), None)),
    "set": (lambda size: set(range(size)), lambda store, value: store.add(number(value))),
    "deque": (lambda size: collections.deque([0.0] * size, size), collections.deque.append),
    "array": (np.zeros, set_item(2)),
    "object array": (lambda size: np.full(size, None), set_item(2)),
    "sign of zero": (np.zeros, lambda store, value: store.__imul__(np.sign(number(value) - 1))),
    "buffer protocol": (lambda size: array.array("d", [0] * size), set_item(2)),
    "table": (lambda size: pd.DataFrame({"a": np.zeros(size)}), set_item("b")),
    "tensor": (torch.zeros, set_item(2)),
    "tensor's data": (torch.zeros, lambda store, value: store.data.fill_(number(value))),
    "tensor through NumPy": (torch.zeros, lambda store, value: store.numpy().fill(number(value))),
    "tensor's attribute": (torch.zeros, lambda store, value: setattr(store, "note", value)),
    "weight": (lambda size: nn.Linear(1, size), lambda store, value: store.bias.data.fill_(number(value))),
    "frozen weight": (
        lambda size: nn.Linear(1, size).requires_grad_(False),
        lambda store, value: store.bias.data.fill_(number(value)),
    ),
    "buffer": (
        lambda size: nn.Identity(),
        lambda store, value: store.register_buffer("b", torch.ones(1) * number(value)),
    ),
    "hook": (lambda size: nn.Identity(), lambda store, value: store.register_forward_hook(lambda *_, kept=value: None)),
    "generator": (lambda size: random.Random(0), lambda store, value: store.randbytes(1 + int(abs(number(value))))),
    "iterator": (
        lambda size: iter(range(10**6)),
        lambda store, value: [next(store) for _ in range(int(number(value)))],
    ),
    "count": (lambda size: itertools.count(), lambda store, value: next(store)),
}
VALUES = {
    "tensor": lambda batch: batch[0].sum(),
    "item": lambda batch: batch[0].sum().item(),
    "float": lambda batch: float(batch[0].sum()),
    "label": lambda batch: int(batch[1][0]),
    "length": lambda batch: batch[0].shape[1],
    "name": lambda batch: batch[2][0],
}
CONDITIONS = {
    "always": lambda module, batch: True,
    "for one label": lambda module, batch: batch[1][0] == 1,
    "for long records": lambda module, batch: batch[0].shape[1] > 6,
    "for short records": lambda module, batch: batch[0].shape[1] < 5,
    "late": lambda module, batch: module.global_step == 2,
}
#: How to put a store inside something, and how to get it out again.
WRAPPERS = {
    "list": (lambda inner: [inner], lambda outer: outer[0]),
    "long list": (lambda inner: [*range(3000), inner], lambda outer: outer[-1]),
    "dict": (lambda inner: {"inner": inner}, lambda outer: outer["inner"]),
    "tuple": (lambda inner: (inner,), lambda outer: outer[0]),
    "object": (Plain, lambda outer: outer.inner),
    "object's dict": (Plain, lambda outer: vars(outer)["inner"]),
    "slot": (Slotted, lambda outer: outer.inner),
    "method": (lambda inner: [inner].__getitem__, lambda outer: outer(0)),
}


class Owner:
    def state_dict(self):
        return {"kept": dump(vars(self).get("kept"))}


class Data(Owner, L.LightningDataModule):
    def __init__(self, seed):
        super().__init__()
        self.train_dataloader = lambda: DataLoader(records(seed), 6, collate_fn=collate)


class Watcher(Owner, L.Callback):
    def __init__(self):
        self.shown = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.shown.append((outputs, batch))


class Writer(L.LightningModule):
    def __init__(self, write):
        super().__init__()
        self.net, self.write = nn.Linear(3, 2), write

    def training_step(self, batch, batch_idx):
        self.write(self, batch)
        outputs = self.net(batch[0])
        self.log("length", float(outputs.shape[1]), batch_size=1)
        return {"loss": outputs.sum() * 0, "outputs": outputs}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def dump(value, path=()):
    """Plain data that shows every bit of a value."""
    if id(value) in path or isinstance(value, L.Trainer | types.ModuleType):
        return None
    path = (*path, id(value))
    if isinstance(value, torch.Tensor):
        return repr(value.detach().as_subclass(torch.Tensor).tolist()), dump(vars(value), path)
    if isinstance(value, np.ndarray | array.array):
        return repr(value.tolist())
    if isinstance(value, pd.DataFrame):
        return repr(value.to_dict())
    if isinstance(value, dict):  # A hook's key is a count of all hooks in the process.
        is_hooks = type(value) is collections.OrderedDict
        return [(None if is_hooks else repr(key), dump(item, path)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return [item if type(item) is int else dump(item, path) for item in value]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()] if value.__name__ == "write" else []
        return dump([cells, value.__kwdefaults__], path)
    if isinstance(value, types.BuiltinMethodType):
        return dump(value.__self__, path)
    if isinstance(value, random.Random | type(iter(range(1)))):
        return repr(value.__reduce__()[1:])
    if isinstance(value, Slotted):
        return dump(value.inner, path)
    if hasattr(value, "__dict__"):
        return dump([vars(value), getattr(type(value), "inner", None)], path)
    return repr(sorted(value) if isinstance(value, set) else value)


def left_by_a_run(seed, owner, wrappers, store, size, value, condition, mode):
    torch.manual_seed(0)
    make, write = STORES[store]
    kept = make(size)
    for name in wrappers:
        kept = WRAPPERS[name][0](kept)

    def step(module, batch):
        target = owners[owner].kept
        for name in reversed(wrappers):
            target = WRAPPERS[name][1](target)
        if CONDITIONS[condition](module, batch):
            write(target, VALUES[value](batch))

    module, folder = Writer(step), mkdtemp(dir=".")
    owners = {"module": module, "layer": module.net, "data module": Data(seed), "callback": Watcher()}
    owners[owner].kept = kept
    callbacks, logger = [owners["callback"], PerSampleGradients(mode)], CSVLogger(folder, "", "")
    strategy = DPStrategy(1.0, unsafe_seed=0, accountant="rdp")
    trainer = quiet_trainer(strategy, callbacks, max_steps=4, logger=logger, log_every_n_steps=1)
    try:
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(module, datamodule=owners["data module"])
    except PrivacyError:
        return None
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    checkpoint = torch.load(f"{folder}/last.ckpt", weights_only=False)
    del checkpoint["lightning_dp"]  # It names the run and its folder.
    logs = [path.read_text() for path in sorted(Path(folder).glob("*.csv"))]
    return dump([module, owners["callback"], vars(owners["data module"]).get("kept"), checkpoint, logs])


def assert_no_trace(*terms):
    first, second = (left_by_a_run(seed, *terms) for seed in (0, 1))
    assert first is None or second is None or first == second
    return first is not None and second is not None


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["module", "layer", "data module", "callback"]),
    st.lists(st.sampled_from(list(WRAPPERS)), max_size=7),
    st.sampled_from(list(STORES)),
    st.sampled_from([3, 1500, 70_000]),
    st.sampled_from(list(VALUES)),
    st.sampled_from(list(CONDITIONS)),
    st.sampled_from(["auto", "one_by_one"]),
)
@example("module", ["long list", "object's dict"], "array", 70_000, "float", "always", "auto")
def test_a_step_that_writes_data_anywhere_leaves_no_trace_or_is_refused(
    owner, wrappers, store, size, value, condition, mode
):
    assert_no_trace(owner, wrappers, store, size, value, condition, mode)


@pytest.mark.parametrize("store", STORES)
def test_only_what_would_be_saved_or_cannot_be_undone_is_refused(store):
    ran = assert_no_trace("module", [], store, 3, "float" if store != "iterator" else "label", "always", "auto")
    assert ran == (store not in ("weight", "frozen weight", "buffer", "count"))


def test_the_comparison_finds_a_trace_when_nothing_is_undone(monkeypatch):
    monkeypatch.setattr("lightning_dp.guards.no_trace.snapshot.Snapshot.restore", lambda self: [])
    terms = ("callback", ["dict"], "list item", 3, "length", "for long records", "auto")
    assert left_by_a_run(0, *terms) != left_by_a_run(1, *terms)


@pytest.mark.parametrize(("wrappers", "store"), [([], "append"), (["long list", "object", "method"], "class")])
def test_a_large_attribute_can_be_reached_through_its_owners_dict(wrappers, store):
    assert assert_no_trace("module", [*wrappers, "object's dict"], store, 1500, "tensor", "always", "auto")
