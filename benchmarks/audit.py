"""The audit's bound and CPU time at a claimed ε = 4, on correct runs and with faults planted in the mechanism.

python -m benchmarks.audit mnist fraud --repeats 5
python -m benchmarks.audit --simulate 300
"""

import argparse
import contextlib
import io
import json
import time
from unittest import mock

import numpy as np
import torch

from lightning_dp.accounting import Budget, Ledger
from lightning_dp.auditing.attack import Attack
from lightning_dp.auditing.bounds import Guesses, lower_bound
from lightning_dp.cli import main as lightning_dp
from lightning_dp.core import SecretRandom
from lightning_dp.engine import ClippedSum

CANARIES, EPSILON, DELTA = 5000, 4.0, 1e-5
SIMULATED = ((1.0, 4), (0.1, 50), (0.01, 100))  # sample rate and steps


def with_noise_times(factor):
    real = SecretRandom.add_normal

    def add_normal(self, values, std, then_scale=1.0):
        real(self, values, std * factor, then_scale)

    return mock.patch.object(SecretRandom, "add_normal", add_normal)


FAULTS = {
    "no noise": lambda: with_noise_times(0),
    "a quarter of the noise": lambda: with_noise_times(0.25),
    "half the noise": lambda: with_noise_times(0.5),
    "no clipping": lambda: mock.patch.object(ClippedSum, "_factors", lambda _, norms: torch.ones_like(norms)),
}


def report(recipe, label, options):
    command = ["audit", recipe, f"--epsilon={EPSILON}", "--json", "--trainer.enable_progress_bar=false", *options]
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        lightning_dp(command)
    result, seconds = json.loads(printed.getvalue()), time.process_time() - start
    bounds = f"ε ≥ {result['epsilon_lower_bound']:.2f} ({result['assumption_free_lower_bound']:.2f} assumption-free)"
    print(f"{recipe}, {label}: {bounds}, {result['correct']}/{result['guesses']}, {seconds:.0f} s", flush=True)


def simulate(rate, steps, audits):
    """The attack and the bound alone, on gradients drawn from the ideal mechanism."""
    sizes = {"units": 1000, "unit": "row", "batch_size": round(1000 * rate), "steps_per_epoch": 1, "steps": steps}
    terms = {"noise_multiplier": None, "decay": None, "budget": Budget(EPSILON, DELTA), "accountant": "pld"}
    plan, random, counts = Ledger().plan_training(**sizes, **terms), np.random.default_rng(0), []
    for _ in range(audits):
        attack, included = Attack(plan, CANARIES), random.random(CANARIES) < 0.5
        for step in range(steps):
            gradients = random.normal(0, plan.schedule.sigma(step), (1, 2, CANARIES))
            gradients[0, 0] += included & (random.random(CANARIES) < rate)
            attack.observe(gradients, np.ones(1))
        counts.append(included[named := attack.guesses()].sum())
    least, median, most = (
        lower_bound(Guesses(CANARIES, len(named), int(correct)), attack.mechanism, DELTA)
        for correct in np.quantile(counts, [0, 0.5, 1])
    )
    print(f"q = {rate}, {steps} steps, {audits} audits: ε ≥ {least:.2f} to {most:.2f}, median {median:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipes", nargs="*")
    parser.add_argument("--repeats", type=int, default=1, help="of the correct run")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--simulate", type=int, default=0, metavar="AUDITS")
    args, options = parser.parse_known_args()
    for recipe in args.recipes:
        for _ in range(args.repeats):
            report(recipe, "correct", options)
        for fault in args.faults:
            with FAULTS[fault]():
                report(recipe, fault, options)
    for rate, steps in SIMULATED if args.simulate else ():
        simulate(rate, steps, args.simulate)


if __name__ == "__main__":
    main()
