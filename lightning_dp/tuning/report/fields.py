"""What the readers of a folder's files share. No code from a file is run."""

import csv
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from lightning_dp.files import refusing_damage, require_small

T = TypeVar("T")


def read_if_present(path: Path, parse: Callable[[Path], T]) -> T | None:
    if not path.is_file():
        return None
    require_small(path)
    with refusing_damage(path, also=(csv.Error, yaml.YAMLError)):
        return parse(path)


def as_epsilon(value: Any) -> float:
    """JSON has no infinity, so no guarantee is written as null."""
    if value is not None and not float(value) >= 0:
        raise ValueError(f"ε is {value!r}")
    return math.inf if value is None else float(value)


def as_number(value: Any) -> float:
    return math.nan if value is None else float(value)
