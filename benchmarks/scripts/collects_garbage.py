"""gc: gc.collect() after every other step."""

import gc

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step, (inputs, labels) in enumerate(DataLoader(images(2560), 32)):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    if step % 2:
        gc.collect()  # planted
