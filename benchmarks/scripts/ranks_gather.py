"""communication: a large tensor is all-reduced in each step."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from parts import convnet, images, join

rank = join()
model = DistributedDataParallel(convnet())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
counts = torch.zeros(8_000_000)
for inputs, labels in DataLoader(images(3840), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    dist.all_reduce(counts)  # planted
dist.destroy_process_group()
