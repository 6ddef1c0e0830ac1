"""recompile: a Python value that changes is passed to compiled code."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from parts import mlp, rows

model = mlp(512, 1024, 1024, 10)
optimizer = torch.optim.SGD(model.parameters(), 0.01)


@torch.compile(backend="aot_eager")
def predict(inputs: Tensor, stage: str) -> Any:
    return model(inputs) * (2 if stage.endswith("0") else 1)


for step, (inputs, labels) in enumerate(DataLoader(rows(5760), 32)):
    optimizer.zero_grad()
    scores = predict(inputs, f"stage {step // 15}")  # planted
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
