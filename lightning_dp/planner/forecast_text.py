"""A forecast in words, with its table."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from lightning_dp.accounting.budget import rounded_up
from lightning_dp.accounting.plan import Plan, counted
from lightning_dp.planner.comparisons import RuleOfThumb

if TYPE_CHECKING:
    from lightning_dp.planner.forecast import EpochRow, Forecast


def describe(forecast: "Forecast", plan: Plan, every: int | None) -> str:
    terms = (f"  {label:<17} {text}" for label, text in _terms(forecast, plan.unit))
    rule = forecast.rule_of_thumb()
    notes = [
        "All three columns bound the same ε. PLD is the tightest. A plain sum adds up each step's own ε and δ.",
        *([_describe_rule(rule, forecast.epsilon)] if rule else []),
        f"Membership inference: {forecast.membership.describe(plan.unit)}",
    ]
    if replace(plan, accountant="pld").run.spent(forecast.steps).accountant != "pld":
        notes[0] += " Here δ or σ is too small for PLD to follow so many steps, so RDP stands in for it, as in a run."
    if forecast.delta >= 1 / forecast.dataset_size:
        notes.append(f"Caveat: δ is at least 1/N = {1 / forecast.dataset_size:.3g}. Choose a δ well below that.")
    blocks = [_answer(forecast), "\n".join(terms), _table(forecast.by_epoch(every))]
    return "\n\n".join([*blocks, *(textwrap.fill(note, 110) for note in notes)])


def _answer(forecast: "Forecast") -> str:
    length = f"{_epochs_text(forecast.epochs)} ({counted(forecast.steps, 'step')})"
    if forecast.halts_early:
        return f"The budget runs out: training halts after {length}."
    sigmas = [phase["noise_multiplier"] for phase in forecast.phases()] or [forecast.noise_multiplier]
    return {
        "noise_multiplier": f"Use a noise multiplier of σ = {', then '.join(map(rounded_up, sigmas))}.",
        "epsilon": f"This run costs ε = {rounded_up(forecast.epsilon)}.",
        "epochs": f"The budget buys {length}.",
        "batch_size": f"The budget allows a batch size of {forecast.batch_size:,}.",
        None: f"The budget buys all {length}.",
    }[forecast.solved_for]


def _terms(forecast: "Forecast", unit: str) -> Iterator[tuple[str, str]]:
    spent = f"ε = {rounded_up(forecast.epsilon)}, δ = {forecast.delta:.3g} per {unit}"
    yield "Spends", f"{spent}, by {forecast.answered_by.upper()}"
    if forecast.budget is not None:
        yield "Budget", str(forecast.budget)
    noise = f"σ = {rounded_up(forecast.noise_multiplier)}"
    if forecast.final_noise_multiplier != forecast.noise_multiplier:
        noise += f" at first, {rounded_up(forecast.final_noise_multiplier)} at the end"
    yield "Noise multiplier", noise + (f", correlated over {forecast.bands} bands" if forecast.bands > 1 else "")
    epoch = counted(forecast.steps_per_epoch, "step")
    yield "Length", f"{_epochs_text(forecast.epochs)} of {epoch}: {forecast.steps:,} in all"
    yield "Batch size", f"{forecast.batch_size:,} of {forecast.dataset_size:,}, so q = {forecast.sample_rate:.4g}"
    for number, phase in enumerate(forecast.phases(), 1):
        sigma, epsilon = rounded_up(phase["noise_multiplier"]), rounded_up(phase["epsilon"])
        yield f"Phase {number}", f"{_epochs_text(phase['epochs'])} from σ = {sigma}, ending at ε = {epsilon}"


def _describe_rule(rule: RuleOfThumb, epsilon: float) -> str:
    verdict = "too little noise" if rule.epsilon > epsilon else "more noise than is needed"
    return (
        f"The rule of thumb σ ≈ q·√(T·ln(1/δ))/ε gives {rule.noise_multiplier:.4g}, or {rule.ratio:.2g} times the σ "
        f"above. That is {verdict}: held constant, it would cost ε = {rounded_up(rule.epsilon)}."
    )


def _epochs_text(epochs: float) -> str:
    return f"{_epoch_number(epochs)} epoch{'' if epochs == 1 else 's'}"


def _epoch_number(epochs: float) -> str:
    """Rounded down, so that a budget never seems to buy an epoch that it does not finish."""
    return f"{math.floor(round(100 * epochs, 6)) / 100:,.2f}".removesuffix(".00")


def _table(rows: list["EpochRow"]) -> str:
    cells: list[tuple[str, ...]] = [("Epoch", "Steps", "σ", "ε by PLD", "ε by RDP", "Plain sum")]
    cells += [(_epoch_number(row.epoch), f"{row.steps:,}", *map(rounded_up, row[2:])) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("".join(cell.rjust(width + 2) for cell, width in zip(line, widths, strict=True)) for line in cells)
