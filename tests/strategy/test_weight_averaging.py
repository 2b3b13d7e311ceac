"""Lightning's own callback. It reads released weights only, so it costs no ε."""

import lightning as L
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.nn.utils import parameters_to_vector

from lightning_dp import PrivacyReport
from tests.helpers import quiet_trainer
from tests.strategy.helpers import Validated, loader


class Weights(L.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append(parameters_to_vector(module.parameters()).detach())


def test_the_result_is_the_mean_of_every_steps_weights_also_across_a_resume():
    seen, first, second = Weights(), Validated(), Validated()
    trainer = quiet_trainer(callbacks=[seen, WeightAveraging()], max_epochs=2)
    trainer.fit(first, loader(), loader())
    trainer.save_checkpoint("run.ckpt")
    torch.testing.assert_close(parameters_to_vector(first.parameters()), torch.stack(seen.steps).mean(dim=0))

    resumed = quiet_trainer(callbacks=[seen, WeightAveraging()], max_epochs=3)
    resumed.fit(second, loader(), loader(), ckpt_path="run.ckpt")
    assert len(seen.steps) == resumed.strategy.report().steps == 12
    torch.testing.assert_close(parameters_to_vector(second.parameters()), torch.stack(seen.steps).mean(dim=0))

    plain = quiet_trainer(max_epochs=2)
    plain.fit(Validated(), loader())
    assert PrivacyReport.from_checkpoint("run.ckpt").epsilon == plain.strategy.report().epsilon
