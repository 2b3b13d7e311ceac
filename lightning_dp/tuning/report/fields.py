"""Reads a file of a folder as it was written, or refuses it by name. It runs no code from the file."""

import csv
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from lightning_dp.errors import PrivacyError

T = TypeVar("T")
FORMAT_VERSION = 1
MOST_BYTES = 256 * 2**20


def read_if_present(path: Path, parse: Callable[[Path], T]) -> T | None:
    if not path.is_file():
        return None
    if path.stat().st_size > MOST_BYTES:
        raise PrivacyError(f"{path} is over {MOST_BYTES // 2**20} MiB, the most that a report reads.")
    try:
        return parse(path)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, csv.Error, yaml.YAMLError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise PrivacyError(f"Cannot read {path}: {cause}. Restore the file as it was written.") from error


def read_json(path: Path, *, versioned: bool = False) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise TypeError("it is not a JSON object")
    if versioned and content["version"] != FORMAT_VERSION:
        raise ValueError(f"it has format {content['version']!r}, and this lightning-dp reads format {FORMAT_VERSION}")
    return content


def as_epsilon(value: Any) -> float:
    """JSON has no infinity, so no guarantee is written as null."""
    if value is not None and not float(value) >= 0:
        raise ValueError(f"ε is {value!r}")
    return math.inf if value is None else float(value)


def as_number(value: Any) -> float:
    return math.nan if value is None else float(value)
