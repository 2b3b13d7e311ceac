"""The edits with which each model runs under Opacus, and runs fastest. No other contender gets them."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from opacus.layers import DPGRU
from torch import Tensor, nn

from benchmarks.architectures import positions_of
from benchmarks.workloads import IGNORED, CausalLanguageModel, CollatedModel, PackedClassifier, Workload


def adapt(workload: Workload, mode: str) -> nn.Module:
    """Edits the workload's network in place, so use the result only."""
    network = workload.module.network
    if workload.name == "resnet18":
        _avoid_writes_in_place(network)
    elif workload.name == "timm_vit":
        _move_tokens_into_layers(network)
    elif workload.name == "packed_gru":
        network.gru = _opacus_gru(network.gru)
    elif workload.name in ("hf_gpt2", "ragged_gpt2"):
        _use_linear_layers(network)
        if mode == "ghost":  # it refuses tied weights
            network.lm_head.weight = nn.Parameter(network.lm_head.weight.detach().clone())
    return network


def example_losses(workload: Workload, network: nn.Module, batch: Any) -> Tensor:
    """One loss for each example, which ghost clipping needs and a model's own loss does not give."""
    if isinstance(workload.module, CausalLanguageModel):
        return _text_losses(network, *batch)
    if isinstance(workload.module, CollatedModel):
        return _text_losses(network, batch["input_ids"], batch["attention_mask"], batch["labels"])
    if isinstance(workload.module, PackedClassifier):
        return _token_losses(network(batch["tokens"], batch["lengths"]), batch["labels"])
    inputs, targets = batch
    losses = _token_losses(network(inputs), targets)
    return losses if losses.ndim == 1 else losses.mean(dim=1)


def _text_losses(network: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    """With a label for each text, or for each token."""
    logits = network(tokens, attention_mask=mask, position_ids=positions_of(tokens)).logits
    if labels.ndim == 1:
        return _token_losses(logits, labels)
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)  # shifting the labels spares a copy of the logits
    return _token_losses(logits, targets).sum(dim=1) / (targets != IGNORED).sum(dim=1)


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)


def _opacus_gru(gru: nn.GRU) -> nn.Module:
    """Opacus has a GRU of its own, written in Python, and refuses torch's."""
    own = DPGRU(gru.input_size, gru.hidden_size, batch_first=gru.batch_first)
    own.load_state_dict(gru.state_dict())
    return own


def _avoid_writes_in_place(resnet: nn.Module) -> None:
    """Backward hooks forbid them on a layer's output."""

    def forward(block: nn.Module, features: Tensor) -> Tensor:
        shortcut = block.downsample(features) if block.downsample else features
        hidden = block.bn1(block.conv1(features)).relu()
        return (block.bn2(block.conv2(hidden)) + shortcut).relu_()

    resnet.relu = nn.ReLU()
    for stage in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
        for block in stage:
            block.forward = MethodType(forward, block)


def _move_tokens_into_layers(vit: nn.Module) -> None:
    """With parameters on the root module, Opacus would run the whole model again under vmap."""

    def embed_positions(self: nn.Module, patches: Tensor) -> Tensor:
        first = self.class_token(patches.new_zeros(len(patches), 1, dtype=torch.long))
        tokens = torch.cat((first, patches), dim=1)
        return tokens + self.positions(positions_of(tokens))

    vit.class_token = nn.Embedding.from_pretrained(vit.cls_token.detach()[0], freeze=False)
    vit.positions = nn.Embedding.from_pretrained(vit.pos_embed.detach()[0], freeze=False)
    vit.cls_token = vit.pos_embed = None
    vit._pos_embed = MethodType(embed_positions, vit)


def _use_linear_layers(gpt2: nn.Module) -> None:
    """Opacus has no rule for Hugging Face's `Conv1D`, which is a transposed `Linear`."""
    from transformers.pytorch_utils import Conv1D

    for name, layer in list(gpt2.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
            gpt2.set_submodule(name, linear)
