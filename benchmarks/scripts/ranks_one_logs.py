"""straggler: one rank alone writes out the weights in each step."""

import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from parts import convnet, images, join

rank = join()
model = DistributedDataParallel(convnet())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in DataLoader(images(3840), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    if rank == 1:
        for _ in range(3):
            json.dumps([each.tolist() for each in model.parameters()])  # planted
dist.destroy_process_group()
