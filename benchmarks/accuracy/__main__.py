"""Measures each recipe whose data is given, beside Opacus and without privacy. It resumes where it stopped."""

import argparse
import warnings
from pathlib import Path

from benchmarks.accuracy import presentation
from benchmarks.accuracy.features import FeatureStore
from benchmarks.accuracy.runs import SIDES, Runner
from benchmarks.accuracy.study import RUNS, Study
from benchmarks.accuracy.tasks import TASKS
from lightning_dp.cli.terminal import quiet_lightning
from lightning_dp.recipes.errors import RecipeError


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    for recipe, task in TASKS.items():
        add(f"--{recipe}", type=Path, metavar="FOLDER", help=f"the data: {task.dataset}")
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="default: all")
    add("--runs", type=int, default=RUNS, help="for each cell of the table (default: %(default)s)")
    add("--again", action="store_true", help="forget the saved runs of these recipes and sides")
    add("--out", type=Path, default=Path("runs/accuracy"), help="default: %(default)s")
    options = parser.parse_args()
    options.data = {recipe: path for recipe in TASKS if (path := getattr(options, recipe))}
    for recipe, path in options.data.items():
        if not path.exists():
            parser.error(f"--{recipe} {path} does not exist")
    if not options.data and not any(options.out.glob("*.json")):
        parser.error(f"{options.out} holds no results. Give the data of at least one recipe, as in --mnist FOLDER")
    return options


def measure(recipe: str, studies: list[Study], options: argparse.Namespace) -> None:
    runner = Runner(TASKS[recipe], options.data[recipe], FeatureStore(options.out / "features" / f"{recipe}.pt"))
    for study in studies:
        if options.again:
            study.clear()
        elif study.is_stale:
            raise SystemExit(f"The {recipe} recipe has changed since {study.path} was begun. Give --again.")
        study.complete(runner, options.runs)


def main() -> None:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    studies = {recipe: {side: Study(options.out, task, side) for side in SIDES} for recipe, task in TASKS.items()}
    with quiet_lightning():
        warnings.filterwarnings("ignore", module="opacus")  # about its generator, its hooks and a sample rate of 1
        warnings.filterwarnings("ignore", "Full backward hook")
        for recipe in options.data:
            try:
                measure(recipe, [studies[recipe][side] for side in options.sides], options)
            except RecipeError as error:
                raise SystemExit(str(error)) from error

    studies = {recipe: sides for recipe, sides in studies.items() if any(study.runs for study in sides.values())}
    tables = presentation.markdown(studies)
    (options.out / "accuracy.md").write_text(tables, encoding="utf-8")
    presentation.draw(studies, options.out / "accuracy.png")
    print(f"\n{tables}\nWrote accuracy.md and accuracy.png in {options.out}")
    for study in (study for sides in studies.values() for study in sides.values() if study.is_stale):
        print(f"{study.path} is from an earlier version of the recipe.")


if __name__ == "__main__":
    main()
