"""`lightning-dp tune`: hands a config to the search, and says what it found."""

import argparse
import contextlib
import copy
import logging
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import yaml

from lightning_dp import recipes
from lightning_dp.accounting.dataset_ledger import DatasetLedger
from lightning_dp.cli.config import RecipeCLI
from lightning_dp.cli.folder import RunFolder
from lightning_dp.cli.privacy_options import PrivacyOptions
from lightning_dp.cli.processes import place_in_run
from lightning_dp.cli.run import SYNTHETIC, run
from lightning_dp.cli.terminal import quiet_lightning
from lightning_dp.cli.usage_errors import UsageError
from lightning_dp.tuning.digests import digest, digest_of_loaders
from lightning_dp.tuning.experiment import Experiment
from lightning_dp.tuning.folder import BEST_CONFIG, claimed
from lightning_dp.tuning.goal import Goal
from lightning_dp.tuning.private import workflow as private
from lightning_dp.tuning.workflow import FILES, sweep

VALIDATION_FRACTION = 0.2
SYNTHETIC_SHARE = 0.25
_SIZE_KEY = "data.init_args.synthetic_size"
_FRACTION_KEY = "data.init_args.validation_fraction"


def tune_privately(config: Path, overrides: list[str], args: argparse.Namespace) -> None:
    goal = Goal.asked(False, args.epsilon, args.tolerance, args.seeds, args.metric, args.mode)
    with claimed(args.out, private.FILES), _resumable():
        if RunFolder(args.out).result.exists():
            raise UsageError(f"--out {args.out} holds a finished search and its model. Another would spend ε again.")
        with quiet_lightning():
            parts = _RecipeParts(config, overrides, PrivacyOptions(), lambda: RunFolder(args.out))
            experiment = Experiment(parts.fresh_model, parts.data, parts.trainer_options(), args.ledger)
            if goal.epsilon is None and not experiment.has_own_budget:
                raise UsageError("The config has no budget for the search and the model to share. Give --epsilon.")
            experiment.prepare_for_scoring = _ask_for_private_metrics
            subject = [parts.written["model"], parts.written.get("data")]
            with _without_recipe_notes():
                choice = private.search(experiment, goal, args.out, subject, parts.written)
        print(f"\nChosen: {choice.settings}.", flush=True)

        def prepare(cli: RecipeCLI) -> None:
            cli.trainer.strategy.record = choice.record  # type: ignore[attr-defined]
            if _is_built_in(parts.datamodule):  # It has computed its features already.
                cli.datamodule = parts.datamodule
            # Skipping the test because one person is in both splits would reveal that person, so their rows go.
            if hasattr(cli.datamodule, "drop_protected_held_out_rows"):
                cli.datamodule.drop_protected_held_out_rows()
            if getattr(cli.datamodule, "tests_on_protected_units", False):
                cli.trainer.limit_test_batches = 0

        run(args.out / BEST_CONFIG, [], PrivacyOptions(), args.out, None, prepare)


def tune_publicly(config: Path, overrides: list[str], args: argparse.Namespace) -> None:
    with quiet_lightning():
        parts = _PartsWithValidation(config, overrides, PrivacyOptions(), lambda: RunFolder(args.out))
        if synthetic := getattr(parts.datamodule, "synthetic", False):
            print(f"{SYNTHETIC}\nTo be quick, the search uses fewer records and runs by default.", flush=True)
        seeds = (2 if synthetic else 3) if args.seeds is None else args.seeds
        goal = Goal.asked(True, args.epsilon, args.tolerance, seeds, args.metric, args.mode)
        experiment = Experiment(parts.fresh_model, parts.data, parts.trainer_options(), args.ledger)

        def identify(trainer: L.Trainer) -> dict[str, str]:
            # A recipe's loaders hold computed features, whose last digits can differ from one process to the next.
            if _is_built_in(parts.datamodule):
                data = digest(_data_files(parts.written, args.out, experiment.ledger))
            else:
                data = digest_of_loaders(trainer)
            return {"config": digest([parts.written, parts.config.get(_SIZE_KEY)]), "data": data}

        with _resumable():
            tuning = sweep(experiment, goal, args.out, identify, parts.written, synthetic=synthetic)
    command = ["lightning-dp", "run", str(args.out / BEST_CONFIG)]
    print(f"\n{tuning}\n\nWrote {args.out / 'report.html'}. Train the winning config with: {shlex.join(command)}")


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes the search.", file=sys.stderr)
        raise


@contextlib.contextmanager
def _without_recipe_notes() -> Iterator[None]:
    """Every trial would repeat them. The final run gives them once."""
    logger = logging.getLogger(recipes.__name__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _ask_for_private_metrics(model: L.LightningModule) -> None:
    """A recipe knows how its loss is bounded, and what else can be measured."""
    if _is_built_in(model):
        model.hparams["private_metrics"] = "training"


class _RecipeParts(RecipeCLI):
    """Builds the model and the data once, and no Trainer."""

    def _set_seed(self) -> None:
        if self.config["seed_everything"] is True:  # a new seed each time would be another search each time
            self.config["seed_everything"] = 0
        super()._set_seed()

    def before_instantiate_classes(self) -> None:
        #: As the user gave it, so that the winning config trains on the validation split too.
        self.written: dict[str, Any] = yaml.safe_load(self.resolved())

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate_classes(self.config)
        self.datamodule, self.untrained = self.config_init.get("data"), self.config_init["model"]
        place_in_run(self.config_init["trainer"])

    def fresh_model(self) -> L.LightningModule:
        self.model = copy.deepcopy(self.untrained)
        self._add_configure_optimizers_method_to_model(None)  # from the config's `optimizer` section, if it has one
        return self.model

    def data(self) -> dict[str, Any]:
        """The recipes keep only what comes from each record alone. Other data modules may keep a baseline's results."""
        return {"datamodule": self.datamodule if _is_built_in(self.datamodule) else copy.deepcopy(self.datamodule)}

    def trainer_options(self) -> dict[str, Any]:
        options = dict(self.config_init["trainer"].items(branches=False))
        callbacks: list[L.Callback] = options["callbacks"]
        if _is_built_in(self.untrained) and not any(hasattr(callback, "monitor") for callback in callbacks):
            options["check_val_every_n_epoch"] = sys.maxsize  # nothing reads the figures before the end
        return options


class _PartsWithValidation(_RecipeParts):
    """For the search on public data, which scores its trials on a validation split."""

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        if self.config.get(_FRACTION_KEY) == 0:
            self.config[_FRACTION_KEY] = VALIDATION_FRACTION
        # A search on synthetic data only shows the workflow, so it should not take long.
        if self.config.get(_SIZE_KEY) and not any("synthetic_size" in argument for argument in self.arguments):
            self.config[_SIZE_KEY] = math.ceil(self.config[_SIZE_KEY] * SYNTHETIC_SHARE)


def _is_built_in(part: object) -> bool:
    return type(part).__module__.startswith(f"{recipes.__name__}.")


def _data_files(config: dict[str, Any], out: Path, ledger: DatasetLedger | None) -> list[tuple[str, Path]]:
    """The files that a recipe may read. What a search writes is not among them, even in the same folder."""
    settings = config["data"]["init_args"]
    roots = [Path(settings[key]) for key in ("path", "catalogue") if settings.get(key)]
    own = [path.resolve() for path in (ledger and ledger.path, *(out / name for name in FILES)) if path]
    files = (file for root in roots for file in (root, *sorted(root.rglob("[!.]*"))) if file.is_file())
    return [(str(file), file) for file in files if not any(map(file.resolve().is_relative_to, own))]
