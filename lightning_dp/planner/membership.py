"""What (ε, δ) rules out for someone who tries to tell whether a unit was in the training set.

The bounds hold for every mechanism with that ε and δ (Kairouz, Oh and Viswanath, arXiv 1311.0776, Theorem 2.1).
"""

import math
from dataclasses import dataclass

FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)


@dataclass(frozen=True)
class MembershipBound:
    """The best that any membership inference attack can do against an (ε, δ)-DP model."""

    epsilon: float
    delta: float

    @property
    def accuracy(self) -> float:
        """The most that a guess can be right, if the unit is as likely to be in as out."""
        odds_against = math.exp(-self.epsilon)
        return (1 + self.delta * odds_against) / (1 + odds_against)

    def true_positive_rate(self, false_positive_rate: float) -> float:
        """The largest share of members that a test can find, if it wrongly flags this share of the others."""
        factor = math.exp(min(self.epsilon, 700))
        return min(1.0, factor * false_positive_rate + self.delta, 1 - (1 - self.delta - false_positive_rate) / factor)

    def to_dict(self) -> dict[str, object]:
        rates = {f"{rate:g}": self.true_positive_rate(rate) for rate in FALSE_POSITIVE_RATES}
        return {"accuracy": self.accuracy, "true_positive_rate_at": rates}

    def describe(self, unit: str) -> str:
        strict, loose = FALSE_POSITIVE_RATES[:2]
        return (
            f"Someone who has the model and all the other data, and asks whether one {unit} was used, is right at most "
            f"{_percent(self.accuracy)} of the time, where a coin gets 50%. A test that wrongly flags {strict:.1%} of "
            f"non-members finds at most {_percent(self.true_positive_rate(strict))} of members, and one that wrongly "
            f"flags {loose:.0%} finds at most {_percent(self.true_positive_rate(loose))}. These are worst cases."
        )


def _percent(bound: float) -> str:
    """Rounded up, so that it is still a bound."""
    return f"{math.ceil(1000 * bound) / 10:g}%"
