"""memory-growth: each worker caches every sample."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from parts import DEVICE, convnet


class Cached(Dataset[tuple[Tensor, int]]):
    def __init__(self) -> None:
        self.cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return 9600

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = self.cache.setdefault(index, torch.ones(3, 48, 48))
        return picture[:, :24, :24], index % 10


torch.set_num_threads(1)
model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(Cached(), 32, num_workers=1, multiprocessing_context="fork")
for inputs, labels in loader:
    inputs, labels = inputs.to(DEVICE), labels.to(DEVICE)
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
