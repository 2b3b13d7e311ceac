"""`lightning-dp tune`: hands a config to the search, and says what it found."""

import argparse
import copy
import math
import shlex
import sys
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
from lightning_dp.cli.run import SYNTHETIC
from lightning_dp.cli.terminal import quiet_lightning
from lightning_dp.tuning.digests import digest, digest_of_loaders
from lightning_dp.tuning.experiment import Experiment
from lightning_dp.tuning.goal import Goal
from lightning_dp.tuning.workflow import BEST_CONFIG, FILES, sweep

VALIDATION_FRACTION = 0.2
SYNTHETIC_SHARE = 0.25
_SIZE_KEY = "data.init_args.synthetic_size"
_FRACTION_KEY = "data.init_args.validation_fraction"


def tune_recipe(config: Path, overrides: list[str], args: argparse.Namespace) -> None:
    with quiet_lightning():
        parts = _RecipeParts(config, overrides, PrivacyOptions(), lambda: RunFolder(args.out))
        if synthetic := getattr(parts.datamodule, "synthetic", False):
            print(f"{SYNTHETIC}\nTo be quick, the search uses fewer records and runs by default.", flush=True)
        seeds = (2 if synthetic else 3) if args.seeds is None else args.seeds
        goal = Goal(args.epsilon, args.tolerance, seeds, args.metric, args.mode)
        experiment = Experiment(parts.fresh_model, parts.data, parts.trainer_options(), args.ledger)

        def identify(trainer: L.Trainer) -> dict[str, str]:
            # A recipe's loaders hold computed features, whose last digits can differ from one process to the next.
            if _is_built_in(parts.datamodule):
                data = digest(_data_files(parts.written, args.out, experiment.ledger))
            else:
                data = digest_of_loaders(trainer)
            return {"config": digest([parts.written, parts.config.get(_SIZE_KEY)]), "data": data}

        try:
            tuning = sweep(experiment, goal, args.out, identify, parts.written, synthetic=synthetic)
        except KeyboardInterrupt:
            print("\nInterrupted. The same command resumes the search.", file=sys.stderr)
            raise
    run = ["lightning-dp", "run", str(args.out / BEST_CONFIG)]
    print(f"\n{tuning}\n\nWrote {args.out / 'report.html'}. Train the winning config with: {shlex.join(run)}")


class _RecipeParts(RecipeCLI):
    """Builds the model and the data once, with a validation split, and no Trainer."""

    def _set_seed(self) -> None:
        if self.config["seed_everything"] is True:  # a new seed each time would be another search each time
            self.config["seed_everything"] = 0
        super()._set_seed()

    def before_instantiate_classes(self) -> None:
        #: As the user gave it, so that the winning config trains on the validation split too.
        self.written: dict[str, Any] = yaml.safe_load(self.resolved())
        if self.config.get(_FRACTION_KEY) == 0:
            self.config[_FRACTION_KEY] = VALIDATION_FRACTION
        # A search on synthetic data only shows the workflow, so it should not take long.
        if self.config.get(_SIZE_KEY) and not any("synthetic_size" in argument for argument in self.arguments):
            self.config[_SIZE_KEY] = math.ceil(self.config[_SIZE_KEY] * SYNTHETIC_SHARE)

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


def _is_built_in(part: object) -> bool:
    return type(part).__module__.startswith(f"{recipes.__name__}.")


def _data_files(config: dict[str, Any], out: Path, ledger: DatasetLedger | None) -> list[tuple[str, Path]]:
    """The files that a recipe may read. What a search writes is not among them, even in the same folder."""
    settings = config["data"]["init_args"]
    roots = [Path(settings[key]) for key in ("path", "catalogue") if settings.get(key)]
    own = [path.resolve() for path in (ledger and ledger.path, *(out / name for name in FILES)) if path]
    files = (file for root in roots for file in (root, *sorted(root.rglob("[!.]*"))) if file.is_file())
    return [(str(file), file) for file in files if not any(map(file.resolve().is_relative_to, own))]
