"""Feature extractors: any model in timm, or a small CNN that needs no download."""

from typing import Any

import torch
from torch import nn

from ..errors import RecipeError

SMALL_CNN = "small_cnn"
DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


class Backbone(nn.Module):
    """Maps uint8 RGB images of `image_size` pixels a side to `width` features each."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, name: str, image_size: int, pretrained: bool) -> None:
        super().__init__()
        self.network = _small_cnn() if name == SMALL_CNN else _from_timm(name, image_size, pretrained)
        # Pixels are scaled by the backbone's published constants, never by statistics of the private images.
        published = getattr(self.network, "pretrained_cfg", {"mean": (0.5, 0.3, 0.2), "std": (0.25, 0.25, 0.25)})
        self.register_buffer("mean", 255 * torch.tensor(published["mean"]).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(published["std"]).view(-1, 1, 1))
        self.width = self._measure_width(name, image_size)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network((images - self.mean) / self.std)

    @torch.no_grad()
    def _measure_width(self, name: str, image_size: int) -> int:
        try:
            return self.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise RecipeError(f"`model.image_size` {image_size} does not suit {name!r}: {error}") from error
        finally:
            self.train()


def _small_cnn() -> nn.Module:
    """About 1,600 weights: each one receives noise, so a private model gains from being small."""
    return nn.Sequential(
        nn.Conv2d(3, 8, kernel_size=4, stride=2, padding=1),
        nn.GroupNorm(8, 8),
        nn.ReLU(),
        nn.Conv2d(8, 16, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def _from_timm(name: str, image_size: int, pretrained: bool) -> nn.Module:
    import timm  # It takes seconds to load, which the offline default need not spend.

    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        resize: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **resize)
    except Exception as error:  # The errors of timm and of the hub's client share no base class.
        raise RecipeError(
            f"`model.backbone` {name!r} is not available: {error}\n"
            "Name a model from timm, such as resnet18.a1_in1k. Its weights come from huggingface.co on first use."
        ) from error
