"""The built-in recipes. A recipe's name is its YAML file's, and its summary is that file's first line."""

from pathlib import Path

from lightning_dp import recipes
from lightning_dp.cli.output import create
from lightning_dp.cli.usage_errors import UsageError


def configs() -> dict[str, Path]:
    return dict(sorted((file.stem, file) for file in Path(recipes.__file__).parent.glob("*/*.yaml")))


def summary(config: Path) -> str:
    return config.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def find_recipe(name: str) -> Path:
    if name not in (known := configs()):
        raise UsageError(f"There is no recipe named {name!r}. The recipes are: {', '.join(known)}.")
    return known[name]


def find_config(name_or_file: str) -> Path:
    if (file := Path(name_or_file)).suffix.lower() not in (".yaml", ".yml"):
        return find_recipe(name_or_file)
    if not file.is_file():
        raise UsageError(f"There is no config file {file}.")
    return file


def copy_recipe(name: str, destination: Path) -> Path:
    source = find_recipe(name)
    target = destination / source.name if destination.is_dir() else destination
    try:
        create(target, source.read_bytes())
    except FileExistsError:
        raise UsageError(f"{target} already exists. Name another file: lightning-dp copy {name} FILE.yaml") from None
    return target
