"""Attention, on torch's fused kernels. vmap's own rule loses them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_dp._compat.torch_internals import is_mapped, opened
from lightning_dp.engine.rules.linear import aligned
from lightning_dp.engine.rules.registry import DECOMPOSITIONS, rule
from lightning_dp.engine.tape import Tape

DECOMPOSITIONS[F.multi_head_attention_forward] = opened(F.multi_head_attention_forward)


@rule(F.scaled_dot_product_attention)
def attention(
    tape: Tape, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    operands = [query, key, value]
    mask_broadcasts = attn_mask is None or (
        not is_mapped(attn_mask)
        and not attn_mask.requires_grad
        and (attn_mask.dim() < query.dim() or len(attn_mask) == 1)
    )
    wholes = aligned(tape, *operands, *([] if attn_mask is None or mask_broadcasts else [attn_mask]))
    sequences = max(whole.shape[1] for whole in wholes)
    if folded := wholes[0].dim() > 4:
        wholes = [whole.expand(-1, sequences, *whole.shape[2:]).flatten(0, 1) for whole in wholes]
    output = F.scaled_dot_product_attention(*wholes, *([attn_mask] if mask_broadcasts else []), *args, **kwargs)  # type: ignore[arg-type]
    return tape.mapped(output.unflatten(0, (tape.size, sequences)) if folded else output)
