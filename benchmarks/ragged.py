"""Texts of many lengths, which a collator pads to the longest of each batch. Nothing is downloaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PADDING = 0


def sentence_lengths(rows: int) -> Tensor:
    """About those of SST-2's training phrases: a mean of 13 tokens, and a long tail."""
    return torch.empty(rows).log_normal_(2.35, 0.68).round().clamp(3, 64).long()


def texts(lengths: Tensor, vocabulary: int) -> list[Tensor]:
    return list(torch.randint(PADDING + 1, vocabulary, (int(lengths.sum()),)).split(lengths.tolist()))


def tokenized(text: Tensor) -> dict[str, Any]:
    """A row as a Hugging Face tokenizer leaves it."""
    return {"input_ids": text.tolist(), "attention_mask": [1] * len(text)}


def tokenizer() -> Any:
    """Hugging Face's collators need one, though only to pad."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": PADDING}, unk_token="[PAD]"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def pad_with_lengths(rows: Sequence[tuple[Tensor, int]]) -> Mapping[str, Tensor]:
    tokens, labels = zip(*rows, strict=True)
    return {
        "tokens": pad_sequence(list(tokens), batch_first=True, padding_value=PADDING),
        "lengths": torch.tensor([len(text) for text in tokens]),
        "labels": torch.tensor(labels),
    }
