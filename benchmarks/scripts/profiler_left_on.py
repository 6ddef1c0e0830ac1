"""switch: the whole run is inside a profiler."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with torch.profiler.profile(record_shapes=True):  # planted
    for inputs, labels in DataLoader(images(6400), 32):
        optimizer.zero_grad()
        scores = model(inputs)
        loss = F.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
