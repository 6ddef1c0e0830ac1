"""optimizer: Adam updates a whole large table for the few rows that were used."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from parts import DEVICE

model = nn.Sequential(nn.EmbeddingBag(100_000, 64), nn.Linear(64, 10)).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
dataset = TensorDataset(torch.randint(100_000, (3200, 8)), torch.randint(10, (3200,)))
for inputs, labels in DataLoader(dataset, 32):
    inputs, labels = inputs.to(DEVICE), labels.to(DEVICE)
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()  # planted
