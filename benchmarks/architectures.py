"""The networks that come from no library. They use only layers that every contender supports."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

HEAD_WIDTH = 64
PATCH = 16


def mlp(features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2))


def layer_norm_mlp(features: int, width: int) -> nn.Module:
    def stage(inputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()]

    return nn.Sequential(*stage(features), *stage(width), nn.Linear(width, 2))


def id_table(rows: int, width: int, ids: int) -> nn.Module:
    """One table for all of a row's ids, as in a click model."""
    head = nn.Linear(ids * width, 128), nn.ReLU(), nn.Linear(128, 2)
    return nn.Sequential(nn.Embedding(rows, width), nn.Flatten(), *head)


def digit_cnn() -> nn.Module:
    def stage(convolution: nn.Conv2d) -> list[nn.Module]:
        return [convolution, nn.Tanh(), nn.MaxPool2d(kernel_size=2, stride=1)]

    return nn.Sequential(
        *stage(nn.Conv2d(1, 16, kernel_size=8, stride=2, padding=3)),
        *stage(nn.Conv2d(16, 32, kernel_size=4, stride=2)),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


class TwoTables(nn.Module):
    """Scores (user, item) pairs."""

    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.users = nn.Embedding(users, 64)
        self.items = nn.Embedding(items, 64)
        self.hidden = nn.Linear(128, 128)
        self.score = nn.Linear(128, 2)

    def forward(self, pairs: Tensor) -> Tensor:
        user, item = pairs.unbind(1)
        return self.score(self.hidden(torch.cat((self.users(user), self.items(item)), dim=1)).relu())


class PackedGRU(nn.Module):
    """Classifies padded texts by the state after each one's last real token."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.gru = nn.GRU(width, 2 * width, batch_first=True)
        self.classify = nn.Linear(2 * width, 2)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.words(tokens), lengths.cpu(), batch_first=True, enforce_sorted=False)
        return self.classify(self.gru(packed)[1][-1])


class SelfAttention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.project_in = nn.Linear(width, 3 * width)
        self.project_out = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.project_in(tokens).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(*parts, is_causal=self.causal)
        return self.project_out(mixed.transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + super().forward(tokens)


class Trunk(nn.Module):
    """Learned positions, pre-norm transformer layers and a final norm."""

    def __init__(self, width: int, depth: int, length: int, causal: bool) -> None:
        super().__init__()
        self.positions = nn.Embedding(length, width)
        self.layers = nn.Sequential()
        for _ in range(depth):
            feed_forward = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.layers.append(Residual(nn.LayerNorm(width), SelfAttention(width, causal)))
            self.layers.append(Residual(nn.LayerNorm(width), *feed_forward))
        self.layers.append(nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(tokens + self.positions(positions_of(tokens)))


class ViT(nn.Module):
    def __init__(self, width: int, depth: int, pixels: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, kernel_size=PATCH, stride=PATCH)
        self.trunk = Trunk(width, depth, (pixels // PATCH) ** 2, causal=False)
        self.classify = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.trunk(self.patches(images).flatten(2).mT).mean(dim=1))


def gpt(width: int, depth: int, length: int, vocabulary: int) -> nn.Module:
    trunk = Trunk(width, depth, length, causal=True)
    return nn.Sequential(nn.Embedding(vocabulary, width), trunk, nn.Linear(width, vocabulary, bias=False))


def positions_of(sequences: Tensor) -> Tensor:
    """One row for each example, since Opacus needs a batch dimension on every layer's input."""
    count, length = sequences.shape[:2]
    return torch.arange(length, device=sequences.device).repeat(count, 1)
