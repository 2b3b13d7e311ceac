"""Train an ordinary LightningModule at ε = 3, test it, and read the guarantee back from its checkpoint."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_dp import DPStrategy, PrivacyBudget, PrivacyReport


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)

    def test_step(self, batch):
        inputs, labels = batch
        self.log("test_accuracy", (self.net(inputs).argmax(dim=1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


inputs = torch.randn(2500, 8)
labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
train_set, test_set = random_split(TensorDataset(inputs, labels), [2000, 500])

model = Classifier()
trainer = L.Trainer(max_epochs=5, strategy=DPStrategy(), callbacks=[PrivacyBudget(epsilon=3.0)])
trainer.fit(model, DataLoader(train_set, batch_size=500))
trainer.test(model, DataLoader(test_set, batch_size=500))  # ε does not cover the held-out rows

report = PrivacyReport.from_checkpoint(trainer.checkpoint_callback.best_model_path)
print(report)
