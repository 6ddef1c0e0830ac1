"""memory-growth: a list keeps each batch's features."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
seen = []
for inputs, labels in DataLoader(images(12800), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    seen.append(inputs.repeat(1, 4, 1, 1))  # planted
