"""overhead: the model is called once for each row."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import mlp, rows

model = mlp(512, 16, 16, 10)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in DataLoader(rows(19200), 64):
    optimizer.zero_grad()
    scores = torch.stack([model(row) for row in inputs])  # planted
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
