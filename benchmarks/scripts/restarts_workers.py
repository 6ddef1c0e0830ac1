"""start-up: short epochs, each with new workers."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from parts import DEVICE, convnet

model = convnet()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
dataset = TensorDataset(torch.randn(96, 3, 24, 24), torch.randint(10, (96,)))
loader = DataLoader(dataset, 32, num_workers=2, multiprocessing_context="fork")
for _ in range(40):
    for inputs, labels in loader:  # planted
        inputs, labels = inputs.to(DEVICE), labels.to(DEVICE)
        optimizer.zero_grad()
        scores = model(inputs)
        loss = F.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
