"""compute: a compiled model, with a short last batch."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import convnet, images

model = torch.compile(convnet(), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.01)  # type: ignore[attr-defined]
for _ in range(3):
    for inputs, labels in DataLoader(images(4010), 32):
        optimizer.zero_grad()
        scores = model(inputs)
        loss = F.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
