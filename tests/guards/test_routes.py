"""The fast route is used only if it gives what plain autograd does, on examples as the collate function made them."""

import collections
import dataclasses
import enum
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy, register_rule
from lightning_dp.engine import forms
from lightning_dp.guards.startup import checks as startup
from tests.engine.test_fallbacks import scale_function, scaled
from tests.helpers import FALLS_BACK, Task, assert_exact, clipped_sum, mlp, quiet_trainer, table

DISAGREES = f"{FALLS_BACK}.*plain autograd"


def test_a_wrong_rule_is_not_used():
    function = scale_function()
    register_rule(function)(lambda grad, x, factor: (None, grad))
    with pytest.warns(match=DISAGREES):
        assert_exact(Task(scaled(function)), table(8))


def test_an_operation_that_mixes_rows_is_not_run_on_a_batch():
    class Mixing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x.mean(0, keepdim=True).expand_as(x))
            return x.mean(0, keepdim=True).expand_as(x) * factor

        @staticmethod
        def backward(ctx, grad):
            return None, (grad * ctx.saved_tensors[0]).sum(0)

    register_rule(Mixing)(lambda grad, x, factor: (None, grad * x.mean(0)))
    net = scaled(Mixing)
    net.a.requires_grad_(False)
    trainer = quiet_trainer()
    with pytest.warns(match=DISAGREES):  # With batches of one, the loss itself couples nothing.
        trainer.fit(Task(net), DataLoader(table(8), 1))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_norms_that_are_too_small_are_noticed_also_under_dropout(dropout, monkeypatch):
    norms = forms.Outer.norms
    monkeypatch.setattr(forms.Outer, "norms", lambda form: norms(form)._replace(squared=norms(form).squared / 4))
    with pytest.warns(match=DISAGREES):
        total = clipped_sum(Task(nn.Sequential(nn.Dropout(dropout), mlp())), table(1), clip=1e-3)
    assert total.norm() <= 1.001e-3


class Tagged(torch.Tensor):
    """Its results take the first argument's `scale`, as medical images do their metadata."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        output = super().__torch_function__(func, types, args, kwargs or {})
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        if isinstance(output, Tagged) and "scale" in getattr(first, "__dict__", ()):
            output.scale = first.scale
        return output


class Annotated(dict):
    def __init__(self, scale, **items):
        super().__init__(items)
        self.scale = scale


class Encoded(collections.UserDict):
    pass


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: torch.Tensor
    scale: torch.Tensor


@dataclasses.dataclass
class Linked:
    x: torch.Tensor
    links: list


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


def with_scale(value, scale):
    value.scale = scale
    return value


def linked(x, scale):
    batch = Linked(x, [scale])
    batch.links.append(weakref.ref(batch))
    return batch


#: How to collate an input and a scale, and how to read them back.
BATCHES = {
    "tensor subclass": (
        lambda x, scale: with_scale(x.as_subclass(Tagged), scale),
        lambda batch: (batch.as_subclass(torch.Tensor), batch.scale),
    ),
    "tensor's attribute": (with_scale, lambda batch: (batch, batch.scale)),
    "dict subclass": (lambda x, scale: Annotated(scale, x=x), lambda batch: (batch["x"], batch.scale)),
    "user dict": (lambda x, scale: with_scale(Encoded(x=x), scale), lambda batch: (batch["x"], batch.scale)),
    "default dict": (
        lambda x, scale: collections.defaultdict(int, x=x, scale=scale),
        lambda batch: (batch["x"] + batch["missing"], batch["scale"]),
    ),
    "slots": (Slotted, lambda batch: (batch.x, batch.scale)),
    "reference to itself": (linked, lambda batch: (batch.links[1]().x, batch.links[0])),
    "flag": (lambda x, scale: (x, bool(scale.sum() > 0)), lambda batch: (batch[0], 1 + (batch[1] is True))),
    "enum": (
        lambda x, scale: (x, Sign.PLUS if scale.sum() > 0 else Sign.MINUS),
        lambda batch: (batch[0], 1 + (batch[1] is Sign.PLUS)),
    ),
}


@pytest.mark.filterwarnings(f"ignore:{FALLS_BACK}(?!.*plain autograd)")
@pytest.mark.parametrize("name", BATCHES)
def test_each_example_keeps_its_own_types_and_metadata(name, monkeypatch):
    make, read = BATCHES[name]
    monkeypatch.setattr("tests.helpers._in_float64", lambda batch: batch)
    monkeypatch.setattr(startup.StartupChecks, "check_loss", lambda self: None)  # A flag is one for a whole batch.

    def loss(net, batch):
        x, scale = read(batch)
        return (F.softplus(net(x.to(net.weight.dtype))) * scale).sum()

    rows = list(TensorDataset(torch.randn(12, 4), torch.randn(12, 1)))
    assert_exact(Task(nn.Linear(4, 1), loss), rows, lambda items: make(*map(torch.stack, zip(*items, strict=True))))


def test_checks_that_take_long_say_so(messages, monkeypatch):
    monkeypatch.setattr(startup, "_QUIET_SECONDS", 0)
    quiet_trainer(DPStrategy(1.0)).fit(Task(mlp()), DataLoader(table(8), 8))
    assert "before any privacy is spent" in messages.text
