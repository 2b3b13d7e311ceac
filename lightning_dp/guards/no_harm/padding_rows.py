"""Finds the embeddings whose padding row no example can give a gradient, so that noise need not move it either."""

from collections import defaultdict
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_dp._compat.torch_internals import tree_leaves

Table = nn.Embedding | nn.EmbeddingBag


def stored_weight(layer: nn.Module) -> Tensor | None:
    """None if the weight is computed. Reading `layer.weight` would compute it, which advances a spectral norm."""
    return dict(layer.named_parameters(recurse=False)).get("weight")


def padded_tables(model: nn.Module) -> list[Table]:
    tables = (layer for layer in model.modules() if isinstance(layer, Table))
    return [table for table in tables if table.padding_idx is not None and stored_weight(table) is not None]


class SkippedRows(TorchFunctionMode):
    """For each parameter, the row that each operation on it leaves without a gradient, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.of: dict[int, set[int | None]] = defaultdict(set)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        output = func(*args, **(kwargs := kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(output)):
            skipped = kwargs.get("padding_idx") if func in (F.embedding, F.embedding_bag) else None
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, nn.Parameter):
                    self.of[id(leaf)].add(skipped)
        return output
