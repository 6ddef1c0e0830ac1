"""host: the model and its optimizer are saved after every third step."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from parts import mlp, rows

model = mlp(512, 2048, 2048, 10)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
for step, (inputs, labels) in enumerate(DataLoader(rows(4800), 32)):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    if step % 3 == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")  # planted
