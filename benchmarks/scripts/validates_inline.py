"""host: the whole held-out set after every tenth step, in the loop itself."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
held_out = images(3200).tensors[0]
for step, (inputs, labels) in enumerate(DataLoader(images(3840), 32)):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        with torch.no_grad():
            for part in held_out.split(64):
                model(part).argmax(1).sum().item()  # planted
