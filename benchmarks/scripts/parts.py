"""The models and the data that the scripts share."""

import os
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def convnet() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 16, 32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*layers, *head).to(DEVICE)


def rows(count: int) -> TensorDataset:
    return TensorDataset(
        torch.randn(count, 512, device=DEVICE), torch.randint(10, (count,), device=DEVICE)
    )


def images(count: int) -> TensorDataset:
    pixels = torch.randn(count, 3, 24, 24, device=DEVICE)
    return TensorDataset(pixels, torch.randint(10, (count,), device=DEVICE))


def join() -> int:
    """This process's rank in a job under torchrun."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ.get("INIT_METHOD"), rank=rank, world_size=ranks)
    return rank
