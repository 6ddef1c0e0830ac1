"""compute: a convnet with accumulation, a scheduler, logging and a checkpoint."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from parts import convnet, images

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
for step, (inputs, labels) in enumerate(DataLoader(images(12800), 32, shuffle=True)):
    loss = F.cross_entropy(model(inputs), labels)
    (loss / 4).backward()
    if step % 4 == 3:
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if step % 100 == 0:
        print(loss.item())
        torch.save(model.state_dict(), "last.pt")
