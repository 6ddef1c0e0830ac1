"""sync: a read in each step keeps the host from running ahead."""

import torch
import torch.nn.functional as F

from parts import mlp, rows

model = mlp(512, 8192, 8192, *[16] * 60, 10)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in [rows(2048).tensors] * 600:
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    loss.item()  # planted
