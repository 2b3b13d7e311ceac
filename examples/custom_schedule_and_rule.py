"""Train with a noise schedule and a clipping rule of your own. The library accounts for both."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import ClippingRule, DPStrategy, NoiseSchedule, PrivacyBudget


def cosine_noise(step, steps):
    """σ falls to half along a cosine. Only the shape matters, since the budget sets the scale."""
    return 3 + math.cos(math.pi * step / steps)


def soft_clipping(norms, clip_norm):
    """Each example's factor. Short gradients pass almost whole, and long ones approach the clip norm."""
    return clip_norm / torch.sqrt(norms**2 + clip_norm**2)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 2)

    def training_step(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


inputs = torch.randn(2000, 8)
loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=500)

callbacks = [PrivacyBudget(epsilon=3.0), NoiseSchedule(cosine_noise), ClippingRule(soft_clipping)]
trainer = L.Trainer(max_epochs=5, strategy=DPStrategy(), callbacks=callbacks)
trainer.fit(Classifier(), loader)

report = trainer.strategy.report()
print(report)
