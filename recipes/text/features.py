"""Takes every text through the encoder once, so that its features depend on that text alone."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from .encoders import Encoder

TOKENS_AT_ONCE = 512
# Only the number of units is public, not that of their texts or tokens.
NO_COUNTS = "{l_bar}{bar}| {elapsed}<{remaining}"


@torch.no_grad()
def embed_all(encoder: Encoder, tokens: Sequence[Tensor], label: str, quiet: bool = False) -> Tensor:
    """One row of features for each text, on the CPU.

    Rounding depends on a batch's shape. If other texts chose that shape, one unit could change what all the others add.
    So a batch holds texts of one length, and that length alone decides its size.
    """
    by_length = defaultdict(list)
    for row, ids in enumerate(tokens):
        by_length[len(ids)].append(row)
    features = torch.empty(len(tokens), encoder.width)
    device, was_training = next(encoder.parameters()).device, encoder.training
    total = sum(map(len, tokens))
    encoder.eval()
    with tqdm(desc=label, total=total, bar_format=NO_COUNTS, mininterval=1, delay=2, disable=quiet) as progress:
        for length, rows in by_length.items():
            size = max(1, TOKENS_AT_ONCE // length)
            for start in range(0, len(rows), size):
                chosen = rows[start : start + size]
                filled = chosen + chosen[:1] * (size - len(chosen))
                ids = torch.stack([tokens[row] for row in filled]).to(device)
                features[chosen] = encoder(ids, torch.ones_like(ids))[: len(chosen)].to(features)
                progress.update(length * len(chosen))
    encoder.train(was_training)
    return features
