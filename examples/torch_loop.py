"""Train privately in a plain torch loop. Nothing here imports Lightning."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import PrivacyReport, PrivateLoop

inputs = torch.randn(2000, 8)
loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=500)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)


def loss(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


loop = PrivateLoop(model, optimizer, loader, loss, epochs=5, epsilon=3.0)
for step in loop:  # Each turn leaves one step's noised gradient in `.grad`.
    optimizer.step()
    if step % loop.steps_per_epoch == 0:
        print(f"Step {step}: ε = {loop.report().epsilon:.2f}")

torch.save({"model": model.state_dict(), **loop.state_dict()}, "private.pt")
report = PrivacyReport.from_checkpoint("private.pt")
print(report)
