"""Reads the plain data in a checkpoint, and never runs code from the file."""

import os
import pickle
import zipfile
from typing import Any

from lightning_dp.errors import PrivacyError

CHECKPOINT_KEY = "lightning_dp"


def read_checkpoint(path: str | os.PathLike[str]) -> Any:
    import torch

    try:
        try:
            return torch.load(path, map_location="meta", weights_only=True)
        except pickle.UnpicklingError:
            # Hyperparameters can be any object. The ledger is plain data, so it can be read without building them.
            with zipfile.ZipFile(path) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                with archive.open(name) as file:
                    return _PlainUnpickler(file).load()
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise PrivacyError(f"Cannot open the checkpoint {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged file can fail in any way
        raise PrivacyError(f"{path} is damaged, or is not a checkpoint. Give a `.ckpt` file from a Trainer.") from error


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Skipped", (_Skipped,), {})

    def persistent_load(self, pid: Any) -> None:
        return None


class _Skipped:
    """Accepts, and drops, whatever unpickling does to build an object."""

    def _drop(self, *args: Any, **kwargs: Any) -> None: ...

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = _drop
