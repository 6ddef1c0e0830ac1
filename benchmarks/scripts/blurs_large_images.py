"""data: each sample is filtered at full size, and then shrunk."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from parts import DEVICE, convnet


class Pictures(Dataset[tuple[Tensor, int]]):
    def __init__(self) -> None:
        self.picture = Image.effect_noise((160, 160), 50).convert("RGB")

    def __len__(self) -> int:
        return 3200

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = self.picture.filter(ImageFilter.GaussianBlur(2))  # planted
        pixels = np.array(picture.resize((24, 24), Image.Resampling.NEAREST))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, index % 10


model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in DataLoader(Pictures(), 32):
    inputs, labels = inputs.to(DEVICE), labels.to(DEVICE)
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
