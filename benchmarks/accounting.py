"""Time calibration, halting and the ε logged each epoch.

    OMP_NUM_THREADS=1 python benchmarks/accounting.py [WORD ...]

Words select the cases whose names contain them. Times are CPU seconds, without imports.
"""

import importlib
import resource
import sys
import time
from typing import Any

from lightning_dp.accounting import Budget, Decay, Ledger

BY_EPOCH = Decay(gamma=0.97)
BY_STEP = Decay(final_ratio=0.5, interval="step")
DEFAULTS: dict[str, Any] = {
    "units": 25_600,
    "unit": "row",
    "batch_size": 256,
    "steps_per_epoch": 100,
    "steps": 3000,
    "noise_multiplier": None,
    "decay": None,
    "budget": Budget(3.0),
    "accountant": "pld",
}
CASES: dict[str, dict[str, Any]] = {
    "pld constant": {},
    "pld epoch decay": {"decay": BY_EPOCH},
    "pld step decay": {"decay": BY_STEP},
    "pld halting": {"noise_multiplier": 1.0, "steps": None},
    "pld halting, epoch decay": {"noise_multiplier": 1.2, "decay": BY_EPOCH},
    "pld halting, step decay": {"noise_multiplier": 1.2, "decay": BY_STEP},
    "pld ε = 0.05": {"budget": Budget(0.05)},
    "pld ε = 1000": {"budget": Budget(1000.0)},
    "pld q = 1": {"batch_size": 25_600, "decay": BY_STEP},
    "pld a million steps": {"units": 2_560_000, "steps": 10**6, "steps_per_epoch": 10**4},
    "pld 10,000 distinct σ": {"steps": 10_000, "decay": BY_STEP},
    "pld σ decays to 1e-9": {"noise_multiplier": 1.0, "budget": None, "decay": Decay(gamma=0.5)},
    "rdp constant": {"accountant": "rdp"},
    "rdp epoch decay": {"accountant": "rdp", "decay": BY_EPOCH},
    "rdp step decay": {"accountant": "rdp", "decay": BY_STEP},
    "prv constant": {"accountant": "prv"},
    "prv epoch decay": {"accountant": "prv", "decay": BY_EPOCH},
    "prv step decay": {"accountant": "prv", "decay": BY_STEP},
}


def measure(name: str, settings: dict[str, Any]) -> None:
    importlib.import_module(f"lightning_dp.accounting.{'prv' if settings['accountant'] == 'prv' else 'pld_rdp'}")
    ledger = Ledger()
    start = time.process_time()
    plan = ledger.plan_training(**settings)
    plan.describe()
    planning = time.process_time() - start

    epochs = []
    while ledger.steps != plan.last_step:
        ledger.book_step()
        if ledger.steps % settings["steps_per_epoch"] == 0 or ledger.steps == plan.last_step:
            start = time.process_time()
            ledger.epsilon()
            epochs.append(time.process_time() - start)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        f"{name:<26}{plan.schedule.sigma(0):>9.4g}{ledger.steps:>9}{ledger.epsilon():>11.5g}"
        f"{planning:>8.2f}{sum(epochs) / len(epochs):>9.3f}{max(epochs):>9.3f}{peak:>9.0f}",
        flush=True,
    )


if __name__ == "__main__":
    print(f"{'case':<26}{'σ₀':>9}{'steps':>9}{'ε':>11}{'plan s':>8}{'epoch s':>9}{'worst s':>9}{'peak MB':>9}")
    for name, changes in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            measure(name, DEFAULTS | changes)
