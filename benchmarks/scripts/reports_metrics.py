"""host: a full report of metrics in each step."""

import torch
import torch.nn.functional as F
from sklearn.metrics import classification_report
from torch.utils.data import DataLoader

from parts import mlp, rows

model = mlp(512, 1024, 1024, 10)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in DataLoader(rows(12800), 32):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    guesses = scores.argmax(1).cpu()
    for average in (0, 1):
        classification_report(labels.cpu(), guesses, zero_division=average)  # planted
