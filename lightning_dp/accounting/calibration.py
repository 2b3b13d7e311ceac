"""Searches for the σ, or the number of steps, that spends a budget.

Each returns a point at which it has evaluated ε and found it within the budget. So the guarantee rests neither on
the searches, nor on the computed ε being exactly monotone.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from lightning_dp.accounting.run import Run

MOST_STEPS = 2**40


def calibrate(run: Run, steps: int, epsilon: float) -> Run | None:
    """`run` with its last phase's first σ set to spend 99.5% to 100% of `epsilon` in `steps`. None if none does."""

    def starting_at(sigma: float) -> Run:
        return replace(run, schedule=run.schedule.with_last_phase_at(sigma), horizon=steps)

    final_ratio = starting_at(1.0).schedule.sigma(steps - 1)
    if final_ratio < 1e-200 or run.spent(max(run.schedule.boundaries, default=0)).epsilon >= epsilon:
        return None
    rough = _Search(lambda sigma: starting_at(sigma).estimate(steps), 1 / final_ratio)
    guess = rough.solve(0.995 * epsilon, 0.998 * epsilon) or 1 / final_ratio
    exact = _Search(lambda sigma: starting_at(sigma).spent(steps).epsilon, guess, rough.slope)
    sigma = exact.solve(0.995 * epsilon, epsilon)
    return None if sigma is None else starting_at(sigma)


def single_release_sigma(accountant: str, epsilon: float, delta: float) -> float | None:
    """The σ of the one unsampled release that spends `epsilon`, less a hair so that shares adding to 1 still fit."""
    search = _Search(lambda sigma: Run(accountant, delta, (sigma,)).spent(0).epsilon, 1.0)
    return search.solve((1 - 1e-6) * epsilon, (1 - 1e-7) * epsilon)


def last_affordable(
    spent: Callable[[int], float], epsilon: float, done: int, wanted: int, guess: int, *, rough: bool = False
) -> int:
    """The last step count up to `wanted` that is within `epsilon`, or `done` if not one more is.

    Strides out from `guess` and then bisects: to the step, or to 1% if `rough`.
    """
    low, high = done, wanted + 1
    steps, stride = min(max(guess, done + 1), wanted), max(1, guess if rough else guess // 128)
    while high - low > (max(1, low // 100) if rough else 1):
        if spent(steps) <= epsilon:
            low, steps = steps, min(steps + stride, wanted)
        else:
            high, steps = steps, steps - stride
        stride *= 2
        if not low < steps < high:
            steps = (low + high) // 2
    return low


class _Search:
    """Secant steps on log ε against log σ, which is nearly a line, and bisection where they leave the bracket."""

    def __init__(self, spent: Callable[[float], float], sigma: float, slope: float = -2.0) -> None:
        self.spent, self.sigma, self.slope = spent, sigma, slope

    def solve(self, least: float, most: float) -> float | None:
        """A σ that spends between `least` and `most`, or the smallest found within `most` if ε jumps over them."""
        too_small, enough = 0.0, math.inf
        previous: tuple[float, float] | None = None
        for attempt in range(60):
            epsilon = self.spent(self.sigma)
            if least <= epsilon <= most:
                return self.sigma
            too_small, enough = (too_small, self.sigma) if epsilon <= most else (self.sigma, enough)
            if too_small > enough * (1 - (most - least) / most / 100) or self.sigma > 1e250:
                break

            miss = math.log(min(max(2 * epsilon / (least + most), 1e-300), 1e300))
            if previous and (slope := (miss - previous[1]) / math.log(self.sigma / previous[0])) < 0:
                self.slope = slope
            previous = self.sigma, miss
            self.sigma *= math.exp(min(max(-miss / self.slope, -2), 2))
            stalling = attempt > 6 and attempt % 2 == 1
            if stalling or not too_small < self.sigma < enough:
                bracketed = too_small > 0 and enough < math.inf
                self.sigma = too_small * math.sqrt(enough / too_small) if bracketed else too_small * 2 or enough / 2
        return enough if enough < math.inf else None
