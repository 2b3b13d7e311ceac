"""The benchmark's models with made-up data. Nothing is downloaded.

workload = build("vit", "small")
trainer.fit(workload.module, workload.loader())
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import architectures, ragged
from benchmarks.architectures import HEAD_WIDTH, PATCH
from lightning_dp import PrivacyUnits

SIZES = ("small", "large")
IGNORED = -100
LEARNING_RATE = 1e-3
_STEPS_PER_EPOCH = 100
_MOST_DATA_BYTES = 1.25e9


class Classifier(LightningModule):
    """Cross-entropy on (inputs, targets), with one target for each example or for each token."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        inputs, targets = batch
        return F.cross_entropy(self.network(inputs).flatten(0, -2), targets.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return sgd(self)


class CausalLanguageModel(Classifier):
    """A Hugging Face model's own loss on (tokens, attention mask, labels)."""

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        tokens, mask, labels = batch
        return self.network(input_ids=tokens, attention_mask=mask, labels=labels).loss


class CollatedModel(Classifier):
    """A Hugging Face model's own loss on what its collator gives."""

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Tensor:
        return self.network(**batch).loss


class PackedClassifier(Classifier):
    """Cross-entropy on padded tokens with their lengths."""

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(batch["tokens"], batch["lengths"]), batch["labels"])


def sgd(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=LEARNING_RATE)


@dataclass
class Workload:
    name: str
    module: Classifier
    #: A list of rows, if they are ragged.
    dataset: TensorDataset | list[Any]
    #: In rows, also where people have several.
    batch_size: int
    collate: Callable[[Any], Any] | None = None

    def loader(self, pin_memory: bool = False, by_person: bool = True) -> DataLoader:
        dataset, each = self.dataset, _RECIPES[self.name].rows_per_person if by_person else 1
        if each > 1:
            dataset = PrivacyUnits(dataset, torch.arange(len(dataset)) // each, name="person")
        size = math.ceil(self.batch_size / each)
        return DataLoader(dataset, size, shuffle=True, collate_fn=self.collate, pin_memory=pin_memory)

    def uses_bf16(self, device: str) -> bool:
        return device == "cuda" and _RECIPES[self.name].bf16

    def precision(self, device: str) -> str:
        """The Trainer's `precision`."""
        return "bf16-mixed" if self.uses_bf16(device) else "32-true"


class _Parts(NamedTuple):
    module: Classifier
    #: Makes the dataset's tensors, given a number of rows. With `collate`, it makes a list of the rows.
    draw: Callable[[int], Sequence[Any]]
    collate: Callable[[Any], Any] | None = None


def _labelled(network: nn.Module, shape: tuple[int, ...], classes: int) -> _Parts:
    def draw(rows: int) -> tuple[Tensor, ...]:
        # Repeated, since copying is much faster than drawing a gigabyte, and step time does not depend on the values.
        distinct = torch.randn(min(rows, 2**24 // math.prod(shape)), *shape)
        return distinct[torch.arange(rows) % len(distinct)], torch.randint(classes, (rows,))

    return _Parts(Classifier(network), draw)


def _mlp() -> _Parts:
    return _labelled(architectures.mlp(30), (30,), 2)


def _layer_norm_mlp() -> _Parts:
    return _labelled(architectures.layer_norm_mlp(200, 512), (200,), 2)


def _id_table(table_rows: int = 80_000, ids: int = 12) -> _Parts:
    network = architectures.id_table(table_rows, 32, ids)
    return _Parts(Classifier(network), lambda rows: (torch.randint(table_rows, (rows, ids)), torch.randint(2, (rows,))))


def _recsys(users: int, items: int = 10_000) -> _Parts:
    def draw(rows: int) -> tuple[Tensor, ...]:
        pairs = torch.column_stack([torch.randint(count, (rows,)) for count in (users, items)])
        return pairs, torch.randint(2, (rows,))

    return _Parts(Classifier(architectures.TwoTables(users, items)), draw)


def _cnn() -> _Parts:
    return _labelled(architectures.digit_cnn(), (1, 28, 28), 10)


def _resnet18(pixels: int) -> _Parts:
    from torchvision.models import resnet18

    return _labelled(resnet18(num_classes=10, norm_layer=partial(nn.GroupNorm, 32)), (3, pixels, pixels), 10)


def _vit(width: int, depth: int, pixels: int) -> _Parts:
    return _labelled(architectures.ViT(width, depth, pixels), (3, pixels, pixels), 10)


def _timm_vit(width: int, depth: int, pixels: int) -> _Parts:
    from timm.models import VisionTransformer

    network = VisionTransformer(
        img_size=pixels, patch_size=PATCH, num_classes=10, embed_dim=width, depth=depth, num_heads=width // HEAD_WIDTH
    )
    return _labelled(network, (3, pixels, pixels), 10)


def _gpt(width: int, depth: int, length: int, vocabulary: int) -> _Parts:
    network = architectures.gpt(width, depth, length, vocabulary)
    return _Parts(Classifier(network), lambda rows: torch.randint(vocabulary, (2, rows, length)).unbind())


def _hf_gpt2(width: int, depth: int, length: int, vocabulary: int) -> _Parts:
    from transformers import GPT2Config, GPT2LMHeadModel

    def draw(rows: int) -> tuple[Tensor, ...]:
        is_text = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))
        tokens = torch.randint(vocabulary, (rows, length)) * is_text
        return tokens, is_text.long(), tokens.where(is_text, IGNORED)

    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=length,
        n_embd=width,
        n_layer=depth,
        n_head=width // HEAD_WIDTH,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return _Parts(CausalLanguageModel(GPT2LMHeadModel(config)), draw)


def _lora(**shape: int) -> _Parts:
    from peft import LoraConfig, get_peft_model

    base, draw, _ = _hf_gpt2(**shape)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return _Parts(CausalLanguageModel(get_peft_model(base.network, config)), draw)


def _ragged_bert() -> _Parts:
    """The size of MiniLM-L6."""
    from transformers import BertConfig, BertForSequenceClassification, DataCollatorWithPadding

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)

    def draw(rows: int) -> list[Any]:
        texts = ragged.texts(ragged.sentence_lengths(rows), config.vocab_size)
        return [ragged.tokenized(text) | {"label": row % 2} for row, text in enumerate(texts)]

    module = CollatedModel(BertForSequenceClassification(config))
    return _Parts(module, draw, DataCollatorWithPadding(ragged.tokenizer()))


def _ragged_gpt2(length: int, vocabulary: int, **shape: int) -> _Parts:
    from transformers import DataCollatorForLanguageModeling

    def draw(rows: int) -> list[Any]:
        return [ragged.tokenized(text) for text in ragged.texts(torch.randint(3, length + 1, (rows,)), vocabulary)]

    module = CollatedModel(_hf_gpt2(length=length, vocabulary=vocabulary, **shape).module.network)
    return _Parts(module, draw, DataCollatorForLanguageModeling(ragged.tokenizer(), mlm=False))


def _packed_gru(vocabulary: int = 8192) -> _Parts:
    def draw(rows: int) -> list[Any]:
        return [(text, row % 2) for row, text in enumerate(ragged.texts(ragged.sentence_lengths(rows), vocabulary))]

    return _Parts(PackedClassifier(architectures.PackedGRU(vocabulary, 128)), draw, ragged.pad_with_lengths)


class _Recipe(NamedTuple):
    make: Callable[..., _Parts]
    #: For each of `SIZES`: the batch size, and the arguments of `make`.
    batch_sizes: tuple[int, int]
    shapes: tuple[dict[str, int], dict[str, int]] = ({}, {})
    bf16: bool = False
    rows_per_person: int = 1


_VISION = ({"width": 384, "depth": 6, "pixels": 128}, {"width": 768, "depth": 12, "pixels": 224})
_TEXT = (
    {"width": 384, "depth": 4, "length": 64, "vocabulary": 8192},
    {"width": 768, "depth": 12, "length": 256, "vocabulary": 50304},
)
_UP_TO_128 = (_TEXT[0] | {"length": 128}, _TEXT[1] | {"length": 128})
_RECIPES = {
    "mlp": _Recipe(_mlp, (1024, 2048)),
    "layer_norm_mlp": _Recipe(_layer_norm_mlp, (512, 2048)),
    "id_table": _Recipe(_id_table, (512, 4096)),
    "recsys": _Recipe(partial(_recsys, users=50_000), (1024, 4096)),
    "cnn": _Recipe(_cnn, (256, 1024)),
    "resnet18": _Recipe(_resnet18, (32, 128), ({"pixels": 96}, {"pixels": 224}), bf16=True),
    "vit": _Recipe(_vit, (16, 128), _VISION, bf16=True),
    "gpt": _Recipe(_gpt, (16, 32), _TEXT, bf16=True),
    "timm_vit": _Recipe(_timm_vit, (16, 128), _VISION, bf16=True),
    "hf_gpt2": _Recipe(_hf_gpt2, (16, 32), _TEXT, bf16=True),
    "lora": _Recipe(_lora, (16, 32), _TEXT, bf16=True),
    "ragged_bert": _Recipe(_ragged_bert, (64, 256), bf16=True),
    "ragged_bert_people": _Recipe(_ragged_bert, (64, 256), bf16=True, rows_per_person=2),
    "ragged_gpt2": _Recipe(_ragged_gpt2, (16, 64), _UP_TO_128, bf16=True),
    "packed_gru": _Recipe(_packed_gru, (64, 256)),
    "million_rows": _Recipe(partial(_recsys, users=1_000_000), (4096, 4096)),
}
#: The rows of the speed table.
NAMES = tuple(name for name in _RECIPES if name != "million_rows")


def build(name: str, size: str = "small", *, batch_size: int | None = None, rows: int | None = None) -> Workload:
    """On the CPU, and the same every time. By default an epoch has 100 batches, or fewer if they are very large."""
    recipe, which = _RECIPES[name], SIZES.index(size)
    batch_size = batch_size or recipe.batch_sizes[which]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module, draw, collate = recipe.make(**recipe.shapes[which])
        if collate:
            return Workload(
                name, module.train(), list(draw(rows or batch_size * _STEPS_PER_EPOCH)), batch_size, collate
            )
        batch_bytes = batch_size * sum(tensor.nbytes for tensor in draw(1))
        rows = rows or batch_size * max(2, min(_STEPS_PER_EPOCH, int(_MOST_DATA_BYTES / batch_bytes)))
        return Workload(name, module.train(), TensorDataset(*draw(rows)), batch_size)
