"""The private step: who is sampled, how much noise is added, and the booking that comes first. No Lightning.

Given a correct clipped sum, ε can be checked from these files, in this order:

1. `core/step.py`: one private step, built from the plan.
2. `core/sampling.py`: who joins it.
3. `core/release.py`: the noise that it and every other release gets.
4. `core/noise.py` and `core/randomness.py`: where that noise comes from.
5. `accounting/receipts.py`: why nothing is released before it is booked.
6. `core/books.py`: the files that hear of a release first.
7. `accounting/ledger.py`: what has been booked.
8. `accounting/plan.py`, `accounting/schedule.py` and `accounting/side_releases.py`: what may be.
9. `accounting/plan_checks.py` and `accounting/planning.py`: what is refused, where the budget ends, and what a
   resumed run must keep.
10. `accounting/run.py` and `accounting/accountants.py`: from the booked releases to ε.
11. `accounting/pld_rdp.py` and `accounting/gaussian.py`: the accountants themselves.
"""

from lightning_dp.core.noise import Noise
from lightning_dp.core.policy import Draft, Policy, Settings
from lightning_dp.core.quantile import QuantileSearch, QuantileTracking
from lightning_dp.core.randomness import SecretRandom
from lightning_dp.core.release import release_mean, release_step, release_sum
from lightning_dp.core.sampling import Sampler, poisson_sample

__all__ = [
    "Draft",
    "Noise",
    "Policy",
    "QuantileSearch",
    "QuantileTracking",
    "Sampler",
    "SecretRandom",
    "Settings",
    "poisson_sample",
    "release_mean",
    "release_step",
    "release_sum",
]
