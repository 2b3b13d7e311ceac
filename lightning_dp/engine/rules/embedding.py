"""Table look-ups. Memory grows with the rows touched, not with the table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dp._compat.torch_internals import is_mapped, reshaped_alone
from lightning_dp.engine.forms import EmbeddingRows
from lightning_dp.engine.rules.registry import decomposition, real_and_shared, rule
from lightning_dp.engine.tape import Tape


@rule(F.embedding)
def embedding(
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    **_: Any,
) -> Any:
    if not real_and_shared(weight):
        return NotImplemented
    whole, size, table_rows = tape.whole(input), tape.size, len(weight)

    def of_weight(grad: Tensor, ids: Tensor) -> EmbeddingRows:
        ids = ids.reshape(size, -1).long()
        values = grad.reshape(*ids.shape, weight[0].numel())
        if padding_idx is not None:
            values = values.masked_fill((ids == padding_idx % table_rows)[..., None], 0)
        if scale_grad_by_freq:
            values = values / (ids[:, :, None] == ids[:, None, :]).sum(2, keepdim=True)
        return EmbeddingRows(ids, values, weight.shape)

    output = weight.detach().index_select(0, whole.flatten())
    output = tape.record(output, [(weight, of_weight)], whole)
    return tape.mapped(reshaped_alone(output, (*whole.shape, *weight.shape[1:])))


@rule(Tensor.__getitem__)
def indexed_table(tape: Tape, table: Tensor, ids: Any) -> Any:
    is_look_up = type(ids) is Tensor and ids.dtype in (torch.int32, torch.int64) and real_and_shared(table)
    if not is_look_up or not table.requires_grad or not is_mapped(ids):
        return NotImplemented
    whole = tape.whole(ids)
    return embedding(tape, tape.mapped(whole.where(whole >= 0, whole + len(table))), table)


@decomposition(F.embedding_bag)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **_: Any,
) -> Any:
    if scale_grad_by_freq or not input.numel():
        return NotImplemented
    vectors = F.embedding(input, weight, padding_idx)
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights[..., None]
    members = torch.ones_like(input, dtype=torch.bool) if padding_idx is None else input != padding_idx % len(weight)
    if offsets is not None and input.dim() == 1:
        positions = torch.arange(len(input), device=input.device)
        ends = offsets[1:] if include_last_offset else F.pad(offsets[1:], (0, 1), value=len(input))
        members = members & (offsets[: len(ends), None] <= positions) & (positions < ends[:, None])
    members = members[..., None]  # [bag, position, 1]
    if mode == "max":
        return torch.where(members, vectors, -torch.inf).max(1).values.where(members.any(1), 0)
    total = torch.where(members, vectors, 0).sum(1)
    return total if mode == "sum" else total / members.sum(1).clamp(min=1)
