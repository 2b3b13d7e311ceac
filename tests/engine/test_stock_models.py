"""Unedited library models are exact on the fast path, with their `state_dict` keys unchanged."""

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.utils.data import TensorDataset

from lightning_dp import fix_model
from tests.engine.helpers import assert_exact, clipped_sum
from tests.helpers import Task, classify, relative_error

SIZE = 5  # both the batch size and the sequence length, so that a mix-up of the axes cannot pass


def images(side=32):
    return TensorDataset(torch.randn(SIZE, 3, side, side), torch.randint(3, (SIZE,)))


def padded_texts():
    masks = torch.arange(SIZE) < torch.tensor([5, 2, 5, 3, 4])[:, None]
    tokens = torch.randint(1, 200, (SIZE, SIZE)) * masks
    return [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


def labelled_texts():
    return [text | {"labels": torch.tensor(row % 2)} for row, text in enumerate(padded_texts())]


def own_loss(net, batch):
    return net(**batch).loss


def gpt2(dropout=0.0, **options):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 200, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes | rates | options)
    return transformers.GPT2LMHeadModel(config)


def bert(head, dropout=0.0):
    sizes = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    return head(transformers.BertConfig(intermediate_size=48, **sizes | rates))


def llama():
    sizes = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=2, **sizes))


def lora(dropout=0.0):
    config = peft.LoraConfig(r=4, lora_dropout=dropout, init_lora_weights=False, fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(dropout), config)


def checkpointed(net):
    net.gradient_checkpointing_enable()
    return net


def pretrained_like(net):
    """Give BatchNorm statistics that keep activations alive, as pretraining would."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    net(torch.randn(32, 3, 32, 32))
    return fix_model(net)


def efficientnet(dropout=0.0):
    net = torchvision.models.efficientnet_b0(num_classes=3, dropout=dropout, stochastic_depth_prob=dropout)
    net.features = nn.Sequential(*net.features[:5], nn.Conv2d(80, 1280, 1))
    return pretrained_like(net)


def vit(dropout=0.0):
    sizes = {"img_size": 32, "embed_dim": 48, "depth": 2, "num_classes": 3, "init_values": 0.5}
    rates = dict.fromkeys(("proj_drop_rate", "attn_drop_rate", "drop_path_rate"), dropout)
    return timm.create_model("vit_tiny_patch16_224", **sizes | rates)


class Sequences(nn.Module):
    def __init__(self, body, batch_first=True):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(200, 16, padding_idx=0), body, nn.Linear(16, 2)
        self.batch_first = batch_first

    def forward(self, input_ids, attention_mask):
        x = self.table(input_ids if self.batch_first else input_ids.T)
        if isinstance(self.body, nn.TransformerEncoder):
            x = self.body(x, src_key_padding_mask=attention_mask == 0)
        else:
            x = self.body(x)[0]
        return self.head(x.mean(1 if self.batch_first else 0))


def encoder(batch_first, dropout=0.0):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, batch_first=batch_first)
    return Sequences(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), batch_first)


def sequence_loss(net, batch):
    return F.cross_entropy(net(batch["input_ids"], batch["attention_mask"]), batch["labels"])


MODELS = {
    "ResNet, frozen BatchNorm": (lambda: pretrained_like(torchvision.models.resnet18(num_classes=3)), classify, images),
    "ResNet, GroupNorm": (
        lambda: fix_model(torchvision.models.resnet18(num_classes=3), "group_norm"),
        classify,
        images,
    ),
    "EfficientNet": (efficientnet, classify, images),
    "ViT": (vit, classify, images),
    "GPT-2": (gpt2, own_loss, padded_texts),
    "GPT-2, eager attention": (lambda: gpt2(attn_implementation="eager"), own_loss, padded_texts),
    "GPT-2, checkpointed": (lambda: checkpointed(gpt2()), own_loss, padded_texts),
    "BERT": (lambda: bert(transformers.BertForSequenceClassification), own_loss, labelled_texts),
    "BERT, masked words": (lambda: bert(transformers.BertForMaskedLM), own_loss, padded_texts),
    "Llama": (llama, own_loss, padded_texts),
    "LoRA": (lora, own_loss, padded_texts),
    "encoder, batch first": (lambda: encoder(True), sequence_loss, labelled_texts),
    "encoder, time first": (lambda: encoder(False), sequence_loss, labelled_texts),
    "LSTM": (lambda: Sequences(nn.LSTM(16, 16, 2), batch_first=False), sequence_loss, labelled_texts),
    "GRU": (lambda: Sequences(nn.GRU(16, 8, batch_first=True, bidirectional=True)), sequence_loss, labelled_texts),
}


@pytest.mark.parametrize("name", MODELS)
def test_clipped_sum_equals_the_one_example_loop(name):
    model, loss, data = MODELS[name]
    task = Task(model(), loss)
    keys = list(task.state_dict())
    assert_exact(task, data())
    assert list(task.state_dict()) == keys


@pytest.mark.parametrize("name", ["EfficientNet", "ViT", "GPT-2", "LoRA", "encoder, time first", "LSTM"])
def test_bf16_stays_on_the_fast_path_and_close(name):
    model, loss, data = MODELS[name]
    assert_exact(Task(model(), loss), data(), precision="bf16-mixed", tolerance=0.25 if "Net" in name else 0.03)


WITH_DROPOUT = {
    "EfficientNet": efficientnet,
    "ViT": vit,
    "GPT-2": gpt2,
    "BERT": lambda rate: bert(transformers.BertForSequenceClassification, rate),
    "LoRA": lora,
    "encoder, batch first": lambda rate: encoder(True, rate),
    "LSTM": lambda rate: Sequences(nn.LSTM(16, 16, 2, dropout=rate), batch_first=False),
}


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_stays_on_and_differs_between_examples(name):
    _, loss, data = MODELS[name]
    task, copies = Task(WITH_DROPOUT[name](0.4), loss), [data()[0]] * 8
    first, second = (clipped_sum(task, copies, clip=1e-4) for _ in range(2))
    assert relative_error(first, second) > 0.01
    assert first.norm() < 0.999 * 8e-4  # with one mask for all, the copies would add up to exactly this
