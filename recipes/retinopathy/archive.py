"""Reads the arrays of an .npz file one image at a time. NumPy would load each array whole."""

import contextlib
import math
import shutil
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from ..errors import RecipeError

MAX_BYTES = 50_000_000_000
MAX_IMAGES = 2_000_000
MAX_SIDE = 8192


class ImageArray:
    """A compressed array has no random access, so it is unpacked into a temporary file that has no name."""

    def __init__(self, name: str, shape: tuple[int, ...], pixels: IO[bytes]) -> None:
        self.name = name
        self.image_shape = shape[1:3] if shape[3:] == (1,) else shape[1:]
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        shutil.copyfileobj(pixels, self._file)
        if self._file.tell() != math.prod(shape):
            raise ValueError(f"`{name}` does not have the size that its header states")

    def read(self, index: int) -> Image.Image:
        length = math.prod(self.image_shape)
        with self._lock:
            self._file.seek(index * length)
            pixels = self._file.read(length)
        return Image.fromarray(np.frombuffer(pixels, np.uint8).reshape(self.image_shape))


@dataclass(frozen=True, slots=True)
class ArchivedImage:
    array: ImageArray
    index: int

    def __str__(self) -> str:
        return f"{self.array.name}[{self.index}]"


class Archive:
    """An open .npz file. Get one from `open_archive`."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.names = [name.removesuffix(".npy") for name in file.namelist()]

    def images(self, name: str) -> list[ArchivedImage]:
        with self._member(name) as (shape, fortran_order, dtype, content):
            if dtype != np.uint8 or len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
                raise ValueError(
                    f"`{name}` must be uint8 of shape (images, height, width) or (images, height, width, 3), "
                    f"but is {dtype} of shape {shape}"
                )
            if not all(1 <= side <= MAX_SIDE for side in shape[1:3]):
                raise ValueError(f"`{name}` has shape {shape}, and a side must have 1 to {MAX_SIDE:,} pixels")
            if fortran_order:
                raise ValueError(f"`{name}` is in Fortran order. Save `numpy.ascontiguousarray` of it")
            array = ImageArray(name, shape, content)
        return [ArchivedImage(array, index) for index in range(shape[0])]

    def numbers(self, name: str) -> list[float]:
        with self._member(name) as (shape, _, dtype, content):
            if dtype.kind not in "iuf" or shape[1:] not in ((), (1,)):
                raise ValueError(f"`{name}` must hold one number for each image, but is {dtype} of shape {shape}")
            return np.frombuffer(content.read(shape[0] * dtype.itemsize), dtype).tolist()

    @contextlib.contextmanager
    def _member(self, name: str) -> Iterator[tuple[tuple[int, ...], bool, np.dtype, IO[bytes]]]:
        if name not in self.names:
            raise ValueError(f"it has no `{name}`, only {', '.join(self.names) or 'an empty index'}")
        with self.file.open(f"{name}.npy") as content:
            is_first_version = np.lib.format.read_magic(content) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            shape, fortran_order, dtype = read_header(content)
            if not shape or shape[0] > MAX_IMAGES:
                raise ValueError(f"`{name}` has shape {shape}, and must be a list of at most {MAX_IMAGES:,} entries")
            yield shape, fortran_order, dtype, content


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """A ValueError inside the block becomes a refusal that names the file."""
    try:
        with zipfile.ZipFile(path) as file:
            if (size := sum(member.file_size for member in file.infolist())) > MAX_BYTES:
                raise ValueError(f"it unpacks to {size / 1e9:,.0f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB")
            yield Archive(file)
    except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise RecipeError(f"Cannot read {path} as a MedMNIST .npz file: {error}.") from error
