"""Takes images from disk through the backbone, holding one batch of them at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils.data import Dataset
from tqdm import tqdm

from ..npz import ArchivedImage
from .images import load_image

BATCH = 16
# Only the number of patients is public, not that of their images.
NO_COUNTS = "{l_bar}{bar}| {elapsed}<{remaining}"


class ImageFiles(Dataset):
    """Images that are read on each access."""

    def __init__(self, images: Sequence[Path | ArchivedImage], size: int) -> None:
        self.images = images
        self.size = size

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> torch.Tensor:
        return load_image(self.images[index], self.size)


def embed_all(
    images: ImageFiles | torch.Tensor, embed: Callable[[torch.Tensor], torch.Tensor], label: str, quiet: bool = False
) -> torch.Tensor:
    """One row of features for each image. Pillow releases the GIL, so threads decode large files in parallel."""
    features = torch.empty(0)
    progress = tqdm(desc=label, total=len(images), bar_format=NO_COUNTS, mininterval=1, delay=2, disable=quiet)
    with progress, ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        for start in range(0, len(images), BATCH):
            indices = range(len(images))[start : start + BATCH]
            batch = embed(torch.stack(list(pool.map(images.__getitem__, indices))))
            if not start:  # Many small blocks, kept between the batches' activations, would fragment the heap.
                features = torch.empty(len(images), batch.shape[1])
            features[start : start + BATCH] = batch
            progress.update(len(indices))
    return features
