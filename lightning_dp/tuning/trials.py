"""The runs of a search. Each is written down before it starts, so that a search resumes and no ε is forgotten."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger

from lightning_dp.accounting import PrivacyReport
from lightning_dp.accounting.budget import delta_for, rounded_up
from lightning_dp.errors import PrivacyError
from lightning_dp.files import Format, JsonObject, write_json
from lightning_dp.tuning.experiment import Candidate, Experiment

_FORMAT = Format(version=1, remedy="What its search has spent is unknown. Restore it, or use another folder.")


@dataclass(eq=False)
class Trial:
    """A private run at the budget `target`, or with none a baseline. An unfinished one is charged all of it."""

    stage: str
    settings: Candidate
    target: float | None
    repeat: int
    epsilon: float = 0.0
    delta: float = 0.0
    #: What validation logged; None if the run did not finish.
    figures: dict[str, float | None] | None = None


class TrialLog:
    """`trials.json`. `identity` holds a digest of each thing that must not change while a search goes on."""

    def __init__(self, folder: Path, identity: dict[str, str]) -> None:
        self.path, self._identity = folder / "trials.json", identity
        stored, self.trials = _FORMAT.read(self.path, _parsed) if self.path.exists() else (identity, [])
        if changed := [name for name in identity if stored.get(name) != identity[name]]:
            if self.private:
                raise PrivacyError(
                    f"{folder} holds a search that differs from this one in its {' and '.join(changed)}. Repeat that "
                    "search to resume it, or choose another folder. "
                    f"Its trials have spent ε = {rounded_up(self.spent[0])}."
                )
            self.trials = []

    @property
    def private(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.target is not None]

    @property
    def spent(self) -> tuple[float, float]:
        """ε and δ. Each trial is chosen after the last, so they add up."""
        return math.fsum(trial.epsilon for trial in self.trials), math.fsum(trial.delta for trial in self.trials)

    def save(self) -> None:
        trials = list(map(asdict, self.trials))
        write_json(self.path, _FORMAT.stamp({"identity": self._identity, "trials": trials}), indent=1)


class Trials:
    """Runs trials, or recalls those that have finished. A search therefore resumes by starting again."""

    def __init__(self, experiment: Experiment, log: TrialLog, announce: Callable[[Trial], None]) -> None:
        self._experiment, self._log, self._announce = experiment, log, announce

    def get(self, stage: str, settings: Candidate, target: float | None, repeat: int) -> Trial:
        for trial in self._log.trials:
            if (trial.settings, trial.target, trial.repeat) == (settings, target, repeat) and trial.figures is not None:
                return trial
        trial = Trial(stage, settings, target, repeat)
        if target is None:
            if (figures := self._experiment.score(self._experiment.baseline(), repeat)) is None:
                raise PrivacyError("Training diverges even without privacy. Lower the learning rate.")
            trial.figures = _finite(figures)
            self._log.trials.append(trial)
        else:
            self._run_privately(trial, target)
        self._log.save()
        self._announce(trial)
        return trial

    def folder(self, trial: Trial) -> Path:
        """Where a private trial has its `metrics.csv` and `result.json`."""
        return self._log.path.with_name("trials") / f"{self._log.private.index(trial) + 1:03}"

    def _run_privately(self, trial: Trial, target: float) -> None:
        experiment, log = self._experiment, self._log
        # The default δ depends on the number of units, which is not known yet. It is largest for a single one.
        trial.epsilon, trial.delta = target, delta_for(1, experiment.budget)
        log.trials.append(trial)
        folder = self.folder(trial)
        trainer = experiment.private(trial.settings, target, trial.repeat, CSVLogger(folder, name="", version=""))
        spent: Callable[[], PrivacyReport] = trainer.strategy.report  # type: ignore[attr-defined]
        log.save()
        try:
            figures = _finite(experiment.score(trainer, trial.repeat) or {})
        except Exception:
            if not spent().epsilon:  # refused before any release
                log.trials.pop()
                log.save()
            raise
        report = spent()
        write_json(folder / "result.json", {**figures, **report.to_dict(), "statement": str(report)}, indent=1)
        # A run that stopped because of its results is guaranteed only the planned ε.
        trial.epsilon, trial.delta, trial.figures = max(report.epsilon, report.planned_epsilon), report.delta, figures


def _parsed(stored: JsonObject) -> tuple[dict[str, str], list[Trial]]:
    trials = [Trial(**trial | {"settings": Candidate(**trial["settings"])}) for trial in stored["trials"]]
    return dict(stored["identity"]), trials


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
