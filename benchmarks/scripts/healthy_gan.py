"""compute: two optimizers in turn."""

import torch
import torch.nn.functional as F

from parts import DEVICE, mlp, rows

model, critic = mlp(64, 1024, 512), mlp(512, 1024, 1)
optimizers = [torch.optim.Adam(each.parameters(), 1e-4, fused=True) for each in (critic, model)]
for real in rows(51200).tensors[0].split(256):
    fake = model(torch.randn(256, 64, device=DEVICE))
    optimizers[0].zero_grad()
    (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
    optimizers[0].step()
    optimizers[1].zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    optimizers[1].step()
