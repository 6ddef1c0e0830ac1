import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import stepwatch as sw
from stepwatch.teaching import race, radiance


def solid_spheres(points):
    """A network that has learnt the shapes, and paints them black."""
    inside = (torch.cdist(points, radiance.CENTRES) < radiance.RADII).any(1, keepdim=True)
    return torch.cat([torch.full_like(points, -20), torch.where(inside, 8.0, -12.0)], dim=1)


def test_rendering_the_true_shapes_gives_the_traced_silhouettes():
    rays = radiance.Spheres.of(1, torch.device("cpu")).held_inputs
    hit = radiance.trace(rays).amax(1) < 1
    dark = radiance.render(solid_spheres, rays, 256).amax(1) < 0.5
    assert 0.2 < hit.float().mean() < 0.5
    assert (hit != dark).float().mean() < 0.002


def test_a_nearer_point_hides_a_further_one_and_empty_space_is_white():
    red, blue, empty = [20.0, -20, -20, 8], [-20.0, -20, 20, 8], [0.0, 0, 0, -12]
    colours = radiance.composite(torch.tensor([[empty, red, blue], [empty] * 3]))
    torch.testing.assert_close(colours, torch.tensor([[1.0, 0, 0], [1, 1, 1]]), atol=1e-4, rtol=0)


def test_hidden_and_empty_points_get_no_denormal_gradient():
    outputs = (30 * torch.randn(64, 32, 4)).clamp(-15, 15).requires_grad_()
    radiance.composite(outputs).square().mean().backward()
    sizes = outputs.grad.abs()
    assert sizes[sizes > 0].min() > torch.finfo().tiny


@pytest.mark.parametrize("selection", [None, "importance", "topk"])
def test_each_method_learns_and_on_a_gpu_can_be_captured(device, monkeypatch, selection):
    def method(task, model):
        if selection:
            model = sw.mine_hard_samples(model, fraction=0.5, selection=selection)

        def loss():
            rays, colours = task.batch(32)
            return F.mse_loss(radiance.render(model, rays, 16), colours)

        return loss

    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(radiance, "HELD_OUT_RAYS", 256)
    task = radiance.Spheres.of(2**12, torch.device(device))
    finish = race.train(task, method, {"lr": 0.004}, seconds=120, seed=0)
    assert finish.error < task.held_out_error(task.model()) / 2
