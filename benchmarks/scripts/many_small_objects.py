"""gc: the collector keeps walking a heap of small objects."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
index = [[number] for number in range(1_500_000)]
recent: list[Any] = [None] * 8
for step, (inputs, labels) in enumerate(DataLoader(images(6400), 32)):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    recent[step % 8] = [[row] for row in range(60_000)]
