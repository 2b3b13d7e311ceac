"""Invented reviews, so that the recipe runs with no data. They describe no real customer and no real product."""

import numpy as np
import pyarrow as pa

from lightning_dp.tables import Table

SUBJECTS = ("the food", "the room", "the service", "the price", "our table", "the view", "breakfast", "the staff")
VERDICTS = (("awful", "poor", "dull", "a letdown", "bad"), ("great", "lovely", "superb", "a delight", "good"))
AGREEMENT = 0.9


def synthetic_reviews(customers: int, seed: int = 0) -> Table:
    """About two reviews for each customer, of one to four remarks, most of which agree with the label."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(customers), rng.geometric(0.5, customers))
    labels = rng.integers(0, 2, len(owners))

    def remark(label: int) -> str:
        verdicts = VERDICTS[label if rng.random() < AGREEMENT else 1 - label]
        return f"{SUBJECTS[rng.integers(len(SUBJECTS))]} was {verdicts[rng.integers(len(verdicts))]}"

    texts = [" and ".join(remark(label) for _ in range(rng.integers(1, 5))) for label in labels]
    return Table.of("The synthetic table", pa.table({"customer_id": owners, "text": texts, "label": labels}))
