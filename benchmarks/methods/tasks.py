"""Each task's data, its network and the settings that all sides share."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

#: The inputs and labels of the training split, and those of the test split.
Splits = tuple[Tensor, Tensor, Tensor, Tensor]

TEXT_MODEL, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 24


def _pictures(*arrays: np.ndarray) -> Splits:
    x, y, test_x, test_y = (torch.tensor(array) for array in arrays)
    x, test_x = (part.reshape(len(part), 28, 28, -1).movedim(-1, 1) / 127.5 - 1 for part in (x, test_x))
    # Opacus' convolution gradients are wrong for channels-last strides, which `contiguous` leaves on a single channel.
    x, test_x = (part.flatten().view(part.shape) for part in (x, test_x))
    return x, y.long().flatten(), test_x, test_y.long().flatten()


def _fashion(folder: Path) -> Splits:
    def read(part: str, kind: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, -1, header)

    parts = ((read(p, "images-idx3", 16).reshape(-1, 784), read(p, "labels-idx1", 8)) for p in ("train", "t10k"))
    return _pictures(*(array for part in parts for array in part))


def _mnist(path: Path) -> Splits:
    return _pictures(*map(np.load(path).get, ("x_train", "y_train", "x_test", "y_test")))


def _retina(path: Path) -> Splits:
    """Whether the grade is 2 or more."""
    x, y, test_x, test_y = _pictures(
        *map(np.load(path).get, ("train_images", "train_labels", "test_images", "test_labels"))
    )
    return x, (y >= 2).long(), test_x, (test_y >= 2).long()


def _adult(path: Path) -> Splits:
    """All sides get the same scaling and categories for free, as if they were public."""
    table = pd.read_csv(path)
    is_test, labels = (table.pop("split") == "test").to_numpy(), table.pop("income").str.startswith(">").to_numpy()
    numbers = table.select_dtypes("number").columns
    table[numbers] = np.log1p(table[numbers])
    table[numbers] = (table[numbers] - table[numbers].mean()) / table[numbers].std()
    x, y = torch.tensor(pd.get_dummies(table).to_numpy("float32")), torch.tensor(labels).long()
    return x[~is_test], y[~is_test], x[is_test], y[is_test]


def _sst2(folder: Path) -> Splits:
    """The first 6,000 phrases, and all of `dev`, each cut or padded to one length."""
    from transformers import AutoTokenizer

    tokenize, splits = AutoTokenizer.from_pretrained(TEXT_MODEL), []
    for name in ("train", "dev"):
        table = pd.read_csv(next(folder.glob(f"{name}.tsv*")), sep="\t", quoting=3)[:6000]
        encoded = tokenize(list(table.sentence), padding="max_length", truncation=True, max_length=TOKENS)
        splits += [torch.tensor(encoded["input_ids"]), torch.tensor(table.label.to_numpy())]
    return splits[0], splits[1], splits[2], splits[3]


def _tanh_cnn(x: Tensor, classes: int) -> nn.Module:
    """That of Tramèr and Boneh, arXiv 2011.11660."""
    first = nn.Conv2d(x.shape[1], 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)
    second = nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, classes))


def _mlp(x: Tensor, classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, classes))


class _LoraClassifier(nn.Module):
    """LoRA on the last two layers' attention, and a linear head on the mean token."""

    def __init__(self, x: Tensor, classes: int) -> None:
        import peft
        from transformers import AutoModel

        super().__init__()
        adapter = peft.LoraConfig(r=4, target_modules=["query", "value"], layers_to_transform=[4, 5])
        self.encoder = peft.get_peft_model(AutoModel.from_pretrained(TEXT_MODEL, add_pooling_layer=False), adapter)
        self.head = nn.Linear(384, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


@dataclass(frozen=True)
class Task:
    load: Callable[[Path], Splits]
    network: Callable[[Tensor, int], nn.Module]
    batch_size: int
    epochs: int
    #: The learning rate times the clip norm. The search starts from this and the next two.
    rate: float
    clip_norm: float = 1.0
    #: Weight decay alone, at the full rate, would shrink the weights by e to this power over the run.
    decay: float = 1.0
    #: Accuracy is the score, unless it is AUROC.
    uses_auroc: bool = False


TASKS = {
    "fashion": Task(_fashion, _tanh_cnn, 2048, 20, 1.0, clip_norm=4.0),
    "mnist": Task(_mnist, _tanh_cnn, 1024, 3, 0.5, clip_norm=4.0),
    "adult": Task(_adult, _mlp, 1024, 10, 0.5, clip_norm=4.0, uses_auroc=True),
    "retina": Task(_retina, _tanh_cnn, 256, 15, 0.12, uses_auroc=True),
    "sst2": Task(_sst2, _LoraClassifier, 256, 1, 0.25, decay=0.0),
}
