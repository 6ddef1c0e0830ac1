"""Two tasks in which a small network learns a function of position."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepwatch.teaching.models import mlp

WIDTH = 64


class Waves(nn.Module):
    """Fixed sine waves in random directions, without which an MLP learns only a blur."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, dimensions: int, frequency: float) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequency * torch.randn(dimensions, WIDTH))
        self.register_buffer("phases", 2 * math.pi * torch.rand(WIDTH))

    def forward(self, positions: Tensor) -> Tensor:
        return torch.addmm(self.phases, positions, self.frequencies).sin()


@dataclass(frozen=True, repr=False, eq=False)
class Field:
    """Positions from -1 to 1 with their targets, for training and held out."""

    inputs: Tensor
    targets: Tensor
    held_inputs: Tensor
    held_targets: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def model(self) -> nn.Module:
        raise NotImplementedError

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each sample."""
        raise NotImplementedError

    def held_out_error(self, model: nn.Module) -> float:
        with torch.no_grad():
            # In pieces that stay in a CPU's cache.
            pieces = self.held_inputs.split(2**12 if self.inputs.is_cpu else 2**18)
            return self._errors(torch.cat([model(piece) for piece in pieces])).mean().item()

    def _errors(self, outputs: Tensor) -> Tensor:
        return self.losses(outputs, self.held_targets)

    def _network(self, frequency: float, start: Tensor | float) -> nn.Module:
        """One that begins at the best constant guess."""
        layers = mlp(WIDTH, WIDTH, WIDTH, self.targets.shape[1])
        layers.get_parameter("4.bias").detach()[:] = start
        waves = Waves(self.inputs.shape[1], frequency)
        return nn.Sequential(waves, *layers).to(self.inputs.device)


class Photograph(Field):
    """From a pixel's position to its colour. The error is the mean squared one."""

    @classmethod
    def of(cls, image: Tensor) -> "Photograph":
        """`image` is (height, width, 3), from 0 to 1. A tenth of its pixels are held out."""
        positions, colours = grid(*image.shape[:2]).to(image.device), image.flatten(0, 1)
        held = torch.rand(len(colours), generator=torch.Generator().manual_seed(0)) < 0.1
        return cls(positions[~held], colours[~held], positions[held], colours[held])

    def model(self) -> nn.Module:
        return self._network(20, self.targets.mean(0).cpu())

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(1)


class Rings(Field):
    """Is a point inside (+1) or outside (-1) two linked rings, which fill 1% of a cube?

    The error is the share of points on the wrong side.
    """

    @classmethod
    def of(cls, size: int, device: torch.device) -> "Rings":
        generator = torch.Generator().manual_seed(0)
        points = 2 * torch.rand(size + max(size // 2, 2**17), 3, generator=generator).to(device) - 1
        sides = cls.side_of(points)
        return cls(points[:size], sides[:size], points[size:], sides[size:])

    @staticmethod
    def side_of(points: Tensor) -> Tensor:
        x, y, z = points.split(1, dim=1)
        distances = (x + 0.14).hypot(y).sub(0.25).hypot(z), (x - 0.14).hypot(z).sub(0.25).hypot(y)
        return torch.where(torch.minimum(*distances) < 0.09, 1.0, -1.0)

    def model(self) -> nn.Module:
        return self._network(3, math.log(0.01))

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Beyond this margin the gradient would be denormal, and a CPU would crawl through it.
        return F.softplus(-(outputs * targets).clamp(max=20))[:, 0]

    def _errors(self, outputs: Tensor) -> Tensor:
        return (~(outputs * self.held_targets > 0)).float()  # NaN counts as wrong


def grid(height: int, width: int) -> Tensor:
    """The (x, y) of each pixel, row by row."""
    rows, columns = torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)
    return torch.cartesian_prod(rows, columns).flip(1)
