import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from stepwatch.teaching import fields, race


def plain(task, model, size):
    def loss():
        rows = torch.randint(len(task), (size,), device=task.inputs.device)
        return task.losses(model(task.inputs[rows]), task.targets[rows]).mean()

    return loss


@pytest.fixture
def photo(device):
    ramp = fields.grid(60, 90).view(60, 90, 2).to(device)
    return fields.Photograph.of(torch.cat([ramp, ramp[..., :1]], dim=2).abs())


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves one second at each reading."""
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_no_held_out_pixel_is_trained_on(photo):
    trained, held = (set(map(tuple, x.tolist())) for x in (photo.inputs, photo.held_inputs))
    assert not trained & held
    assert len(trained | held) == 60 * 90


def test_the_rings_fill_a_hundredth_of_the_cube_and_a_new_model_misses_just_that():
    rings = fields.Rings.of(1000, torch.device("cpu"))
    inside = (rings.held_targets > 0).float().mean().item()
    assert inside == pytest.approx(0.01, abs=0.001)
    assert rings.held_out_error(rings.model()) == pytest.approx(inside)
    assert rings.held_out_error(lambda points: torch.full((len(points), 1), math.nan)) == 1


def test_a_run_stops_at_its_budget_learns_and_leaves_the_generator_alone(photo, ticking):
    before = torch.get_rng_state()
    short, long = (race.train(photo, plain, (64, 0.01), seconds, 0) for seconds in (2, 101))
    assert long.steps == 100 * short.steps
    assert long.error < short.error
    assert torch.equal(before, torch.get_rng_state())


def test_a_race_runs_every_entrant_at_every_budget_and_seed(photo, ticking):
    entrants = {"one": (plain, (8, 0.01)), "same": (plain, (8, 0.01))}
    errors = race.race(photo, entrants, [2, 4], 2).set_index(["method", "seconds", "seed"])["error"]
    assert len(errors) == 8
    assert errors["one"].nunique() == 4
    assert errors["one"].to_dict() == pytest.approx(errors["same"].to_dict())


def test_tuning_tries_sizes_then_rates_and_never_prefers_a_run_that_diverged():
    def error_of(setting):
        size, rate = setting
        return math.nan if size == 1 else abs(size - 4) + rate

    tries = race.tune(error_of, [1, 2, 4], [0.1, 0.2, 0.3])
    assert list(tries) == [(1, 0.2), (2, 0.2), (4, 0.2), (4, 0.1), (4, 0.3)]
    assert race.best_of(tries) == (4, 0.1)


@pytest.mark.parametrize(("goal", "seconds"), [(9, 1), (4, 2), (2, 4), (1, math.inf)])
def test_time_to_a_goal_is_read_off_log_axes(goal, seconds):
    assert race.time_to(goal, {4: 2, 1: 8}) == pytest.approx(seconds)
