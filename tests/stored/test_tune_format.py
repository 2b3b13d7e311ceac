"""A search that an earlier version began still resumes."""

from pathlib import Path

import pytest

from lightning_dp import PrivacyError
from lightning_dp.tuning.experiment import Candidate
from lightning_dp.tuning.trials import TrialLog, Trials

FOLDER = Path(__file__).with_name("tune")
IDENTITY = {"data": "6c1f0a52d4b7e839"}


def test_version_1_is_recalled_and_its_unfinished_trial_counts():
    log = TrialLog(FOLDER, IDENTITY)
    assert log.spent == (5.5, 2e-5)
    assert Trials(None, log, None).get("clip norm", Candidate(0.2), 3.0, 0).figures == {"val_auroc": 0.98}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"version": 1', '"version": 2', "Upgrade"), ('"trials"', '"trails"', "damaged"), ("{", "", "damaged")],
)
def test_a_log_that_cannot_be_read_is_refused(old, new, cause):
    Path("trials.json").write_text((FOLDER / "trials.json").read_text().replace(old, new))
    with pytest.raises(PrivacyError, match=cause):
        TrialLog(Path(), IDENTITY)
