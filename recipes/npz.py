"""Reads the arrays of an .npz file: whole, or one image at a time where they may not fit in memory."""

import contextlib
import math
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from .errors import RecipeError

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
    """One image of an array, which is read when it is needed."""

    array: ImageArray
    index: int

    def read(self) -> Image.Image:
        return self.array.read(self.index)

    def __str__(self) -> str:
        return f"{self.array.name}[{self.index}]"


class Archive:
    """An open .npz file. Get one from `open_archive`. `names` has its arrays' names in lower case."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.names = {member.removesuffix(".npy").lower(): member for member in file.namelist()}
        if len(self.names) < len(file.namelist()):
            raise ValueError("two of its arrays have the same name, but for letter case")

    def array(self, name: str) -> np.ndarray:
        with self._open(name) as content:
            return np.lib.format.read_array(content, allow_pickle=False)

    def images(self, name: str) -> list[ArchivedImage]:
        with self._open(name) as content:
            shape, fortran_order, dtype = _read_header(name, content)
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
        with self._open(name) as content:
            shape, _, dtype = _read_header(name, content)
        if dtype.kind not in "iuf" or shape[1:] not in ((), (1,)):
            raise ValueError(f"`{name}` must hold one number for each image, but is {dtype} of shape {shape}")
        return self.array(name).ravel().tolist()

    def listing(self) -> str:
        return ", ".join(f"`{name}`" for name in self.names) or "no arrays"

    def _open(self, name: str) -> IO[bytes]:
        if name not in self.names:
            raise ValueError(f"it has no `{name}`, but has {self.listing()}")
        return self.file.open(self.names[name])


def is_npz(path: Path) -> bool:
    return path.suffix.casefold() == ".npz" and not path.is_dir()


@contextlib.contextmanager
def open_archive(path: Path, max_bytes: int) -> Iterator[Archive]:
    """An error inside the block becomes a refusal that names the file."""
    try:
        with zipfile.ZipFile(path) as file:
            if (size := sum(member.file_size for member in file.infolist())) > max_bytes:
                raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {max_bytes:,}")
            yield Archive(file)
    except RecipeError:
        raise
    except Exception as error:  # The errors of zip, zlib and NumPy's header parser share no base class.
        raise RecipeError(f"Cannot read {path} as an .npz file: {error}.") from error


def _read_header(name: str, content: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_first_version = np.lib.format.read_magic(content) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(content)
    if not shape or shape[0] > MAX_IMAGES:
        raise ValueError(f"`{name}` has shape {shape}, and must be a list of at most {MAX_IMAGES:,} entries")
    return shape, fortran_order, dtype
