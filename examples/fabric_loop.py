"""Train privately in a Fabric loop, which chooses the device and the precision."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dp import AdaptiveClipping, PrivateLoop

inputs = torch.randn(2000, 8)
dataset = TensorDataset(inputs, (inputs[:, 0] > 0).long())
net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))

fabric = L.Fabric(devices=1, precision="bf16-mixed")
model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.5))
loader = fabric.setup_dataloaders(DataLoader(dataset, batch_size=500))


def loss(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


loop = PrivateLoop(model, optimizer, loader, loss, epochs=5, epsilon=3.0, callbacks=[AdaptiveClipping()])
for _ in loop:  # The loop takes the gradients, so there is no `fabric.backward`.
    optimizer.step()

report = loop.report()
print(report)
