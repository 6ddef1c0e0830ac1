"""data: a generator unpacks a whole shard for each batch."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from parts import DEVICE, convnet

SHARD = zlib.compress(np.random.rand(600, 3, 24, 24).astype(np.float32).tobytes())


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    for start in range(150):
        unpacked = zlib.decompress(SHARD)  # planted
        pixels = np.frombuffer(unpacked, np.float32).reshape(-1, 3, 24, 24)
        yield torch.tensor(pixels[start : start + 32]), torch.randint(10, (32,))


model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in batches():
    inputs, labels = inputs.to(DEVICE), labels.to(DEVICE)
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
