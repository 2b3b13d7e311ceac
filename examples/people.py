"""Protect each customer, with all their payments, and watch a noised loss that the same ε covers."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import DPStrategy, PrivacyBudget, PrivacyUnits, PrivateMetric


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)

    def training_step(self, batch):  # The batch holds ordinary rows, with no ids.
        payments, is_fraud = batch
        return F.binary_cross_entropy_with_logits(self.score(payments)[:, 0], is_fraud)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


# Each of 1,000 customers has from one to nine payments.
customer_ids = torch.arange(1000).repeat_interleave(torch.randint(1, 10, (1000,)))
payments = torch.randn(len(customer_ids), 8)
rows = TensorDataset(payments, (payments[:, 0] > 1).float())

customers = PrivacyUnits(rows, customer_ids, name="customer")
noised_loss = PrivateMetric("loss", data="training", loss_bound=1.0, every_n_epochs=5)
trainer = L.Trainer(max_epochs=5, strategy=DPStrategy(), callbacks=[PrivacyBudget(epsilon=3.0), noised_loss])
trainer.fit(Detector(), DataLoader(customers, batch_size=250))  # 250 customers in a step, on average

logged = trainer.callback_metrics
print(f"Training loss: {logged['private_train_loss']:.2f} ± {logged['private_train_loss_error']:.2f}")
report = trainer.strategy.report()
print(report)
