"""compute: two ranks with equal work."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from parts import convnet, images, join

join()
model = DistributedDataParallel(convnet())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in DataLoader(images(6400), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
