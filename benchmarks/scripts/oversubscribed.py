"""threads: six times as many threads as cores."""

import os

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

torch.set_num_threads(6 * len(os.sched_getaffinity(0)))  # planted
model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in DataLoader(images(6400), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
