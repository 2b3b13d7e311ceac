"""The edits with which a recipe's model runs under Opacus' ghost clipping, with a person as one example."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from opacus.grad_sample import register_grad_sampler, register_norm_sampler
from torch import Tensor, nn


class Table(nn.Embedding):
    """Has a rule of its own. Opacus' rule counts the padding entry, which has no gradient, and so clips too hard."""


@register_norm_sampler(Table)
def _table_norms(layer: Table, activations: Sequence[Tensor], backprops: Tensor) -> dict[nn.Parameter, Tensor]:
    ids = activations[0].long()
    pairs, places = (ids + layer.num_embeddings * torch.arange(len(ids))[:, None]).unique(return_inverse=True)
    if layer.padding_idx is not None:
        backprops = backprops * (ids != layer.padding_idx)[..., None]
    entries = torch.zeros(len(pairs), layer.embedding_dim).index_add_(0, places.flatten(), backprops.flatten(0, 1))
    squares = torch.zeros(len(ids)).index_add_(0, pairs // layer.num_embeddings, entries.square().sum(1))
    return {layer.weight: squares.sqrt()}


class Copies(nn.Module):
    """Gives each example its copy of a parameter that belongs to no layer, since Opacus has rules for layers only."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ones: Tensor) -> Tensor:
        return ones[:, None] * self.weight


@register_grad_sampler(Copies)
def _copies_gradients(layer: Copies, activations: Sequence[Tensor], backprops: Tensor) -> dict[nn.Parameter, Tensor]:
    return {layer.weight: backprops}


class ByUnit(nn.Module):
    """Shows its layer one example for each unit, while the model around it sees rows. Units have equally many rows."""

    units = 0

    def __init__(self, layer: nn.Linear | nn.Embedding) -> None:
        super().__init__()
        if isinstance(layer, nn.Embedding):
            table = Table.from_pretrained(layer.weight, freeze=False, padding_idx=layer.padding_idx)
            table.weight, layer = layer.weight, table
        self.layer = layer

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    def forward(self, rows: Tensor) -> Tensor:
        if isinstance(self.layer, Table):
            return self.layer(rows.reshape(self.units, -1)).view(*rows.shape, -1)
        return self.layer(rows.reshape(self.units, -1, rows.shape[-1]).squeeze(1)).view(*rows.shape[:-1], -1)


class UnitLayers(nn.Module):
    """The trainable part of a model, as Opacus sees it. It shares the model's parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        kinds = nn.Linear | nn.Embedding
        layers = {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.weight.requires_grad}
        loose = {name: p for name, p in model.named_parameters(recurse=False) if p.requires_grad}
        self.originals, self.loose = layers, loose
        self.layers = nn.ModuleList(map(ByUnit, layers.values()))
        self.copies = nn.ModuleList(map(Copies, loose.values()))

    @contextmanager
    def inside(self, model: nn.Module, units: int, rows: int) -> Iterator[None]:
        """Have `model` use these layers, on a batch of `rows` rows that lists each of its `units` units in turn."""
        for name, layer in zip(self.originals, self.layers, strict=True):
            layer.units = units
            model.set_submodule(name, layer)
        for name, copies in zip(self.loose, self.copies, strict=True):
            model._parameters[name] = copies(torch.ones(units)).repeat_interleave(rows // units, dim=0)
        try:
            yield
        finally:
            model._parameters.update(self.loose)
            for name, layer in self.originals.items():
                model.set_submodule(name, layer)
