"""Chapter 7's radiance field: a scene of three textured spheres, and its renderer.

A ray is a start and a direction, of shape (2, 3). A model maps a point to a colour and a density.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepwatch.teaching.fields import WIDTH, Field, Waves, grid
from stepwatch.teaching.models import mlp

CENTRES = torch.tensor([[-0.38, 0.1, 0.0], [0.36, 0.22, 0.1], [0.08, -0.42, -0.15]])
RADII = torch.tensor([0.36, 0.28, 0.24])
PAINTS = torch.tensor([[0.0, 0.45, 0.7], [0.9, 0.6, 0.0], [0.0, 0.62, 0.45]])
RAY_LENGTH = 2  # A ray crosses the ball of radius 1 that holds the scene.
HELD_OUT_RAYS, EVALUATION_POINTS = 2**12, 128


class Spheres(Field):
    """The task of predicting a ray's colour."""

    @classmethod
    def of(cls, size: int, device: torch.device) -> Self:
        """Trace `size` training rays, and the held-out rays, in random directions."""
        generator = torch.Generator().manual_seed(0)
        count = size + HELD_OUT_RAYS
        directions, sideways = torch.randn(2, count, 3, generator=generator)
        directions = F.normalize(directions)
        offsets = F.normalize(directions.cross(sideways, dim=1))
        offsets *= 0.8 * torch.rand(count, 1, generator=generator).sqrt()
        rays = torch.stack([offsets - directions, directions], dim=1)
        rays, colours = rays.to(device), trace(rays).to(device)
        return cls(rays[:size], colours[:size], rays[size:], colours[size:])

    def model(self) -> nn.Module:
        return nn.Sequential(Waves(3, 5), *mlp(WIDTH, 96, 96, 96, 4)).to(self.inputs.device)

    def predict(self, model: nn.Module, inputs: Tensor) -> Tensor:
        pieces = inputs.split(2**5 if inputs.is_cpu else 2**12)
        return torch.cat([render(model, rays, EVALUATION_POINTS, jitter=False) for rays in pieces])


def camera_rays(side: int) -> Tensor:
    """Return the rays of a square picture, row by row. They all run along the z axis."""
    starts = F.pad(0.8 * grid(side, side), (0, 1), value=-1)
    return torch.stack([starts, torch.tensor([0.0, 0.0, 1.0]).expand_as(starts)], dim=1)


def trace(rays: Tensor) -> Tensor:
    """Return each ray's true colour: that of the first surface that it meets, or white."""
    starts, directions = rays.unbind(1)
    to_centres = CENTRES - starts[:, None]
    closest_at = (to_centres * directions[:, None]).sum(2)
    half_chord = (RADII**2 + closest_at**2 - to_centres.square().sum(2)).sqrt()  # NaN for a miss
    distance, sphere = (closest_at - half_chord).nan_to_num(torch.inf).min(1)
    hits = starts + distance[:, None] * directions
    pattern = 0.5 + 0.5 * (3 * (10 * hits).sin().prod(1, keepdim=True)).tanh()
    return torch.where(distance.isfinite()[:, None], PAINTS[sphere] * (0.3 + 0.7 * pattern), 1)


def points_along(rays: Tensor, count: int, jitter: bool = True) -> Tensor:
    """Return a point in each of `count` equal segments of each ray, of shape (rays, count, 3)."""
    offsets = torch.rand(len(rays), count, 1, device=rays.device) if jitter else 0.5
    places = torch.arange(count, device=rays.device)[:, None] + offsets
    return torch.addcmul(rays[:, :1], places, rays[:, 1:], value=RAY_LENGTH / count)


def composite(outputs: Tensor) -> Tensor:
    """Blend each ray's points from front to back, over white, given raw colours and densities."""
    colours, log_densities = outputs.split([3, 1], dim=2)
    # The limits keep gradients from becoming denormal, which would slow only a plain backward pass.
    depths = log_densities.clamp(-12, 8).exp() * (RAY_LENGTH / outputs.shape[1])
    transmittance: Tensor = F.pad(depths.cumsum(1), (0, 0, 1, 0)).clamp(max=20).neg().exp()
    # Each point adds its colour in proportion to the light that it stops, which is minus the diff.
    return torch.sub(transmittance[:, -1], (transmittance.diff(dim=1) * colours.sigmoid()).sum(1))


def render(model: nn.Module, rays: Tensor, count: int, jitter: bool = True) -> Tensor:
    """Return each ray's colour, from the model's outputs at `count` points along it."""
    outputs = model(points_along(rays, count, jitter).flatten(0, 1))
    return composite(outputs.unflatten(0, (len(rays), count)))
