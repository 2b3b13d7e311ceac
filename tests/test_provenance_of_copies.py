"""ε follows weights that are merged, averaged, rounded or copied out of a loaded model."""

import peft
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch.utils.data import DataLoader

from lightning_dp import provenance
from tests.helpers import Task, mlp, quiet_trainer, table


def earlier_runs(net, *callbacks):
    trainer = quiet_trainer(callbacks=callbacks, enable_checkpointing=bool(callbacks))
    trainer.fit(Task(net, lr=0.1), DataLoader(table(), 16))
    return trainer.strategy.report().earlier_runs


def net_with(state_dict):
    net = mlp()
    net.load_state_dict({name.removeprefix("net."): value for name, value in state_dict.items()})
    return net


@pytest.fixture(autouse=True)
def _a_new_process(monkeypatch):
    monkeypatch.setattr(provenance, "_ledger_of_digest", {})


def test_a_merged_adapter():
    adapted = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], r=2))
    earlier_runs(adapted)
    assert earlier_runs(adapted.merge_and_unload().requires_grad_()) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_that_were_stored_at_half_precision(dtype):
    earlier_runs(net := mlp())
    assert earlier_runs(net_with({name: value.to(dtype) for name, value in net.state_dict().items()})) == 1


def test_the_average_in_a_checkpoint():
    earlier_runs(mlp(), WeightAveraging(), ModelCheckpoint(".", "{step}", every_n_train_steps=3))
    assert earlier_runs(net_with(torch.load("step=3.ckpt")["state_dict"])) == 1


def test_a_copy_of_a_loaded_model_but_not_the_pretrained_layer_in_it():
    net = mlp()
    net[0].requires_grad_(False)
    pretrained = {f"0.{name}": value.clone() for name, value in net[0].state_dict().items()}
    earlier_runs(net, ModelCheckpoint(".", "last"))
    provenance._ledger_of_digest.clear()

    def from_pretrained():
        return net_with(mlp().state_dict() | pretrained)

    loaded = Task.load_from_checkpoint("last.ckpt", net=mlp())
    assert earlier_runs(net_with(loaded.state_dict())) == 1
    assert not provenance.ledgers_of(from_pretrained())
