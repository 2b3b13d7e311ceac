"""Results as Markdown and JSON, with the machine that gave them."""

import json
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.race import Effort, Result
from benchmarks.worker import THREADS

#: By model or experiment, then by contender.
Results = Mapping[str, Mapping[str, Result]]
_LIBRARIES = ("torch", "lightning", "opacus", "torchvision", "timm", "transformers", "peft")


def environment(command: str, results: Results) -> dict[str, str]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = {result.gpu for row in results.values() for result in row.values() if result.gpu}
    versions = [f"{name} {sys.modules[name].__version__}" for name in _LIBRARIES if name in sys.modules]
    return {
        "command": shlex.join(["python", "-m", command, *sys.argv[1:]]),
        "hardware": ", ".join([*gpus, cpu[1] if cpu else platform.machine(), f"torch threads: {THREADS}"]),
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def figure(value: float | None, scale: float = 1.0) -> str:
    if value is None:
        return "–"
    return f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:#.3g}"


def cell(result: Result, value: float | None, scale: float = 1.0) -> str:
    return figure(value, scale) if result.status == "ok" else result.status


def ratio(above: float | None, below: float | None) -> str:
    return f"{above / below:.2f}×" if above and below else "–"


def notes(results: Results) -> str:
    """Why a cell is empty, and what was warned of."""
    return "\n".join(
        f"- {model}, {name}: {' '.join(text.split())[:400]}"
        for model, row in results.items()
        for name, result in row.items()
        for text in filter(None, (result.error, *result.warnings))
    )


def save(stem: Path, command: str, effort: Effort, results: Results, sections: Sequence[str]) -> str:
    """Write `stem`.md and `stem`.json, and return the Markdown."""
    about = environment(command, results)
    heading = f"`{about['command']}`\n\n{about['hardware']}. {about['versions']}."
    markdown = "\n\n".join(filter(None, (heading, *sections, notes(results)))) + "\n"
    plain = {model: {name: asdict(result) for name, result in row.items()} for model, row in results.items()}
    stem.with_suffix(".md").write_text(markdown, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps({**about, "effort": asdict(effort), "results": plain}, indent=1))
    return markdown
