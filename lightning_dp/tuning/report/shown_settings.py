"""The settings of a config that may be shown, and compared with another's."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

MOST_SETTINGS = 200
# `unsafe_seed` would let the reader subtract the noise.
_SECRET = re.compile(r"(unsafe_seed|key|token|secret|password)$", re.IGNORECASE)
_PLAIN = (str, int, float)


def read_settings(path: Path) -> dict[str, str]:
    return settings_of(path.read_bytes())


def settings_of(text: str | bytes) -> dict[str, str]:
    """Only what shapes training. A logger's section, say, could hold an access key."""
    config = yaml.safe_load(text)
    trainer = config.get("trainer") or {}
    settings = {f"Trainer {name}": trainer.get(name) for name in ("max_epochs", "precision", "devices")}
    for section in (config.get("model"), config.get("data"), trainer.get("strategy")):
        if isinstance(section, dict):
            settings |= _arguments(section, _PLAIN)
    for callback in trainer.get("callbacks") or []:
        if isinstance(callback, dict) and str(callback.get("class_path")).startswith("lightning_dp."):
            settings |= dict(_arguments(callback, (*_PLAIN, list, dict))) or {_owner(callback): "on"}
    return {name: str(value) for name, value in list(settings.items())[:MOST_SETTINGS] if value is not None}


def _arguments(section: dict[str, Any], kinds: tuple[type, ...]) -> Iterator[tuple[str, object]]:
    for name, value in (section.get("init_args") or {}).items():
        if value is not None and _SECRET.search(name):
            value = "withheld"
        if isinstance(value, kinds) and value not in ([], {}):
            yield f"{_owner(section)} {name}", value


def _owner(section: dict[str, Any]) -> str:
    return str(section.get("class_path")).rpartition(".")[2]
