"""The benchmark's models with made-up data. Nothing is downloaded.

workload = build("vit", "small")
trainer.fit(workload.module, workload.loader())
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import architectures
from benchmarks.architectures import HEAD_WIDTH, PATCH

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


def sgd(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=LEARNING_RATE)


@dataclass
class Workload:
    name: str
    module: Classifier
    dataset: TensorDataset
    batch_size: int

    def loader(self, pin_memory: bool = False) -> DataLoader:
        return DataLoader(self.dataset, self.batch_size, shuffle=True, pin_memory=pin_memory)

    def uses_bf16(self, device: str) -> bool:
        return device == "cuda" and _RECIPES[self.name].bf16

    def precision(self, device: str) -> str:
        """The Trainer's `precision`."""
        return "bf16-mixed" if self.uses_bf16(device) else "32-true"


class _Parts(NamedTuple):
    module: Classifier
    #: Makes the dataset's tensors, given a number of rows.
    draw: Callable[[int], tuple[Tensor, ...]]


def _labelled(network: nn.Module, shape: tuple[int, ...], classes: int) -> _Parts:
    def draw(rows: int) -> tuple[Tensor, ...]:
        # Repeated, since copying is much faster than drawing a gigabyte, and step time does not depend on the values.
        distinct = torch.randn(min(rows, 2**24 // math.prod(shape)), *shape)
        return distinct[torch.arange(rows) % len(distinct)], torch.randint(classes, (rows,))

    return _Parts(Classifier(network), draw)


def _mlp() -> _Parts:
    return _labelled(architectures.mlp(30), (30,), 2)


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

    base, draw = _hf_gpt2(**shape)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return _Parts(CausalLanguageModel(get_peft_model(base.network, config)), draw)


class _Recipe(NamedTuple):
    make: Callable[..., _Parts]
    #: For each of `SIZES`: the batch size, and the arguments of `make`.
    batch_sizes: tuple[int, int]
    shapes: tuple[dict[str, int], dict[str, int]] = ({}, {})
    bf16: bool = False


_VISION = ({"width": 384, "depth": 6, "pixels": 128}, {"width": 768, "depth": 12, "pixels": 224})
_TEXT = (
    {"width": 384, "depth": 4, "length": 64, "vocabulary": 8192},
    {"width": 768, "depth": 12, "length": 256, "vocabulary": 50304},
)
_RECIPES = {
    "mlp": _Recipe(_mlp, (1024, 2048)),
    "recsys": _Recipe(partial(_recsys, users=50_000), (1024, 4096)),
    "cnn": _Recipe(_cnn, (256, 1024)),
    "resnet18": _Recipe(_resnet18, (32, 128), ({"pixels": 96}, {"pixels": 224}), bf16=True),
    "vit": _Recipe(_vit, (16, 128), _VISION, bf16=True),
    "gpt": _Recipe(_gpt, (16, 32), _TEXT, bf16=True),
    "timm_vit": _Recipe(_timm_vit, (16, 128), _VISION, bf16=True),
    "hf_gpt2": _Recipe(_hf_gpt2, (16, 32), _TEXT, bf16=True),
    "lora": _Recipe(_lora, (16, 32), _TEXT, bf16=True),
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
        module, draw = recipe.make(**recipe.shapes[which])
        batch_bytes = batch_size * sum(tensor.nbytes for tensor in draw(1))
        rows = rows or batch_size * max(2, min(_STEPS_PER_EPOCH, int(_MOST_DATA_BYTES / batch_bytes)))
        return Workload(name, module.train(), TensorDataset(*draw(rows)), batch_size)
