"""slowdown: a metric is computed again over all the scores so far."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import mlp, rows

model = mlp(512, 1024, 1024, 10)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
history = []
for inputs, labels in DataLoader(rows(16000), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    history.append(scores.detach().flatten())
    median = torch.cat(history).sort().values[len(history) * 160].item()  # planted
