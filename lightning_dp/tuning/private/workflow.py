"""A whole private search: the opening, the trials and their payment, and the settings that it hands on."""

import math
import sys
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lightning_dp.accounting.budget import delta_for
from lightning_dp.accounting.earlier_runs import left_of, refuse_other_units
from lightning_dp.accounting.gaussian import Releases
from lightning_dp.accounting.own_accountant import accountant_name
from lightning_dp.accounting.plan import Plan
from lightning_dp.accounting.plan_checks import refuse_means_by_row
from lightning_dp.accounting.run import Run
from lightning_dp.accounting.side_releases import TRIAL_SCORES, TRIAL_STEPS, TrialReleases
from lightning_dp.callbacks import PrivacyBudget
from lightning_dp.core.record import RunRecord
from lightning_dp.errors import PrivacyError
from lightning_dp.tuning.digests import digest
from lightning_dp.tuning.experiment import Candidate, Experiment
from lightning_dp.tuning.folder import BEST_CONFIG, quiet, write_best_config
from lightning_dp.tuning.goal import Goal
from lightning_dp.tuning.private.log import SEARCH_LOG, ScoredTrial, SearchLog
from lightning_dp.tuning.private.opening import OpeningStrategy
from lightning_dp.tuning.private.pattern import Merit, Point, best_point, next_point
from lightning_dp.tuning.private.score import SCORE_SHARE
from lightning_dp.tuning.private.trial import TrialStrategy

TRIALS = 10
#: Of the budget's μ², for all trials together. The final run's noise grows by about 1/√(1 − share).
SEARCH_SHARE = 0.25
FILES = (SEARCH_LOG, BEST_CONFIG, "last.ckpt", "config.yaml", "result.json", "metrics.csv", "report.html")
#: Arguments of the Trainer for every fit.
NO_EXACT_FIGURES: dict[str, Any] = {"limit_val_batches": 0}

_LENGTH_SHARE, _FEWEST_STEPS = 0.25, 50
_LEAST_LEFT_TO_TRAIN = 0.05
_NOTE = "The ε of last.ckpt in this folder covers that choice. Another run of this config spends more, and omits it."


@dataclass(frozen=True)
class Choice:
    """What the search hands to the final run, whose strategy must take `record` as its own."""

    settings: Candidate
    record: RunRecord
    trials: list[ScoredTrial]
    metric: str


def search(
    experiment: Experiment, goal: Goal, folder: Path, subject: Any, config: dict[str, Any], progress: bool = True
) -> Choice:
    """Run or resume a search, in a folder that is claimed. `subject` describes the model, and holds nothing private."""
    epsilon = goal.epsilon or experiment.budget.epsilon
    with quiet():
        choice = _Search(experiment, replace(goal, epsilon=epsilon), folder, subject).run(progress)
    config = config | {"trainer": config["trainer"] | NO_EXACT_FIGURES}
    write_best_config(experiment, choice.settings, epsilon, config, folder, _NOTE)
    return choice


class _Search:
    """Opens the final run when it is built."""

    def __init__(self, experiment: Experiment, goal: Goal, folder: Path, subject: Any) -> None:
        assert goal.epsilon is not None
        self._experiment, self._goal, self._log = experiment, goal, SearchLog(folder)
        log, start = self._log, experiment.start
        log.record.note_folders([folder.resolve()])  # The journal is kept here, wherever the checkpoints go.
        opening = OpeningStrategy(experiment.settings, log.record, is_sealed=bool(log.trials), goal=goal)
        options = experiment.private_options(start, goal.epsilon) | NO_EXACT_FIGURES
        experiment.observe(experiment.silent(options | {"strategy": opening}))
        self._books, self._outline, policy = opening.books, opening.outline, opening.books.policy
        self._accountant = accountant_name(policy.settings.accountant)
        # The final run is accounted jointly with the trials, so its plan may not be chosen after their scores.
        terms = {
            "model": subject,
            "size or length": asdict(self._outline),
            "budget or noise": [policy.digests()["noise"], str(self._accountant)],
            "start or metric": [start, goal.metric, goal.mode],
            "ledger": str(policy.dataset_ledger),
            "place, as a copy does": str(folder.resolve()),
        }
        log.require({name: digest(value) for name, value in terms.items()})

        assert policy.budget is not None
        self._budget = left_of(policy.budget, log.record.ledger.earlier_runs)
        self._delta = delta_for(self._outline.units, self._budget)
        sigma = log.record.ledger.mean_noise_multiplier(
            share=1.0,
            units=self._outline.units,
            budget=self._budget,
            noise_multiplier=None,
            accountant=self._accountant,
        )
        self._refuse_starved_run(sigma)
        own_sigma = sigma * math.sqrt(TRIALS / SEARCH_SHARE)
        self._trial_epsilon = Run(self._accountant, self._delta, (own_sigma,)).spent(0).epsilon

    def run(self, progress: bool) -> Choice:
        log = self._log
        if progress and log.trials:
            print(f"Resuming after {len(log.trials)} of {TRIALS} trials.", file=sys.stderr)
        while len(log.trials) < TRIALS and (point := next_point(self._merits())) is not None:
            trial = self._run_trial(point)
            if progress:
                score = "no score" if trial.score is None else f"{log.metric} {trial.score:.4f} ± {trial.error:.4f}"
                print(f"{len(log.trials):>3}  {trial.settings!s:<56} {score}", file=sys.stderr)
        return Choice(self._settings_at(best_point(self._merits())), log.record, log.trials, log.metric)

    def _merits(self) -> dict[Point, Merit]:
        """A point whose trial was cut off is tried again, at the cost of another trial."""
        sign = 1 if self._log.mode == "max" else -1
        return {
            trial.point: Merit() if trial.score is None else Merit(sign * trial.score, trial.error or 0.0)
            for trial in self._log.trials
            if trial.outcome != "begun"
        }

    def _settings_at(self, point: Point) -> Candidate:
        """With SGD, the clip norm moves with C × the rate held fixed, so that it does not set the step size too."""
        start, rate = self._experiment.start, point.step - point.clip * self._outline.uses_sgd
        clip_norm, factor = _moved(start.max_grad_norm, point.clip), _moved(start.learning_rate_factor, rate)
        return replace(start, max_grad_norm=clip_norm, learning_rate_factor=factor)

    @property
    def _trial_steps(self) -> int:
        """Whole epochs, if there are several."""
        outline = self._outline
        steps, epoch = max(math.ceil(_LENGTH_SHARE * outline.steps), _FEWEST_STEPS), outline.steps_per_epoch
        return min(outline.steps, steps if steps < epoch else epoch * math.ceil(steps / epoch))

    @property
    def _rate_in_a_trial(self) -> float:
        """The factor at which noise moves a trial's weights as far as it will move the final run's.

        Over T steps that is rate × √T for Adam, and rate × T/μ for SGD. The signal's part then grows in proportion to
        μ, which is the linear scaling rule of Panda et al. (arXiv 2212.04486).
        """
        shortening = self._outline.steps / self._trial_steps
        mu_ratio = math.sqrt(SEARCH_SHARE / TRIALS * (1 - SCORE_SHARE) / (1 - SEARCH_SHARE))
        return shortening * mu_ratio if self._outline.uses_sgd else math.sqrt(shortening)

    def _run_trial(self, point: Point) -> ScoredTrial:
        experiment, log, trial = self._experiment, self._log, ScoredTrial(point, self._settings_at(point))
        seed = experiment.settings.unsafe_seed
        seed = None if seed is None else seed + 1 + len(log.trials)  # Equal noise would cancel between trials.
        settings = replace(experiment.settings, max_grad_norm=trial.settings.max_grad_norm, unsafe_seed=seed)

        def admit(plan: Plan) -> None:
            log.metric, log.mode = str(strategy.score.goal.metric), str(strategy.score.goal.mode)
            self._pay_for(trial, plan)

        strategy = TrialStrategy(settings, log.record.means, self._goal, admit)
        options = self._trial_options(trial.settings) | {"strategy": strategy}
        try:
            experiment.observe(experiment.silent(options), is_trial=True)
        except Exception:
            # One record can cause an error. To skip it quietly would let that record steer the search.
            if strategy.record.ledger.steps:
                trial.outcome = "failed"
                log.record.ledger.caveats.add("failed_trial")
                log.save()
            raise
        if not strategy.record.ledger.steps:
            raise PrivacyError("A trial ended before its first step. Check what stops the Trainer.")
        for value, error in strategy.score.latest.values():
            trial.score, trial.error = float(value), float(error)
        trial.outcome = "ended"
        log.save()
        return trial

    def _trial_options(self, settings: Candidate) -> dict[str, Any]:
        settings = replace(settings, learning_rate_factor=settings.learning_rate_factor * self._rate_in_a_trial)
        options = self._experiment.options_with(settings, PrivacyBudget(self._trial_epsilon, self._delta))
        steps = self._trial_steps
        length = {"max_steps": steps, "max_epochs": math.ceil(steps / self._outline.steps_per_epoch)}
        return options | NO_EXACT_FIGURES | length | dict.fromkeys(("min_steps", "min_epochs", "max_time"))

    def _pay_for(self, trial: ScoredTrial, plan: Plan) -> None:
        """The first trial books them all. Each is then held to its part, and is on disk before it releases anything."""
        log, books, wanted = self._log, self._books, plan.run.releases(plan.last_step or 0)
        refuse_means_by_row(books.ledger.means, plan)
        refuse_other_units(plan.unit, books.ledger.earlier_runs)
        books.dataset_budget.reserve(self._budget.spendable, self._delta)
        if not log.booked:
            for purpose, (sigma, rate, times) in zip((TRIAL_SCORES, TRIAL_STEPS), wanted, strict=True):
                terms = plan.units, self._budget, self._accountant, purpose
                books.ledger.book_ahead(TrialReleases(uuid.uuid4().hex, sigma, *terms, rate, TRIALS * times))
        if len(wanted) != len(log.booked) or not all(map(_is_covered, wanted, log.booked)):
            raise PrivacyError(
                "This trial would release more than the search has paid for. Every fit of a search must have the same "
                "number of units and the same batch size."
            )
        books.ledger.caveats |= {"unsafe_seed"} if books.policy.settings.unsafe_seed is not None else set()
        log.trials.append(trial)
        log.save()
        books.write_down()
        books.dataset_budget.charge_once(next_steps=0)

    def _refuse_starved_run(self, whole_sigma: float) -> None:
        means = [mean for mean in self._log.record.ledger.means if not isinstance(mean, TrialReleases)]
        taken = sum((whole_sigma / mean.sigma) ** 2 for mean in means)
        taken += sum(request.budget_share for request in self._books.policy.requests)
        if taken + SEARCH_SHARE > 1 - _LEAST_LEFT_TO_TRAIN:
            raise PrivacyError(
                f"Preprocessing and private metrics take {taken:.0%} of the budget and the search {SEARCH_SHARE:.0%}, "
                "which leaves too little to train. Lower their `budget_share`."
            )


def _is_covered(wanted: Releases, booked: TrialReleases) -> bool:
    return wanted.sigma >= booked.sigma and wanted.rate <= booked.rate and TRIALS * wanted.times <= booked.times


def _moved(value: float, half_decades: int) -> float:
    return float(f"{value * 10 ** (half_decades / 2):.2g}") if half_decades else value
