import warnings

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from opacus.accountants import PRVAccountant

from lightning_dp import DPStrategy, NoiseDecay, PrivacyBudget, PrivacyReport
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Logged, Validated, loader


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_each_epoch_logs_an_epsilon_that_opacus_agrees_with(gamma):
    logger, callbacks = Logged(), [PrivacyBudget(epsilon=20.0, delta=1e-5), NoiseDecay(gamma=gamma)]
    trainer = quiet_trainer(DPStrategy(1.2, max_grad_norm=0.5), callbacks, logger=logger, max_epochs=3)
    trainer.fit(Validated(), loader(100, 8))

    sigmas, peer, expected = [1.2 * gamma**epoch for epoch in range(3)], PRVAccountant(), []
    for sigma in sigmas:
        peer.history.append((sigma, 0.08, 13))
        with warnings.catch_warnings(action="ignore"):
            expected.append(peer.get_epsilon(1e-5))
    assert logger.column("privacy/epsilon") == pytest.approx(expected, abs=0.03)
    assert logger.column("privacy/epsilon_remaining") == pytest.approx([20 - spent for spent in expected], abs=0.03)
    assert logger.column("privacy/noise_multiplier") == pytest.approx(sigmas)
    assert logger.column("privacy/delta") == pytest.approx([1e-5] * 3)
    assert logger.column("privacy/max_grad_norm") == [0.5] * 3
    assert trainer.strategy.report().epsilon == pytest.approx(logger.column("privacy/epsilon")[-1])
    assert "one row, of 100" in str(trainer.strategy.report())


@pytest.mark.parametrize(
    "when", [{"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 3}], ids=str
)
def test_a_checkpoint_is_named_for_its_own_epsilon(when, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{privacy/epsilon:.4f}", save_top_k=-1, auto_insert_metric_name=False, **when)
    trainer = quiet_trainer(DPStrategy(1.0, accountant="rdp"), [saver], max_epochs=2, enable_checkpointing=True)
    trainer.fit(Validated(), loader(), loader(8))
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) == 2
    for path in paths:
        assert float(path.stem) == pytest.approx(PrivacyReport.from_checkpoint(path).epsilon, abs=1e-3)
