import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mining import time_to
from stepwatch.teaching import race
from stepwatch.teaching.fields import Photograph, grid

SETTING = {"size": 64, "lr": 0.01}


def plain(task, model, size):
    def loss():
        inputs, targets = task.batch(size)
        return F.mse_loss(model(inputs), targets)

    return loss


@pytest.fixture
def photo(device):
    ramp = grid(60, 90).view(60, 90, 2).to(device)
    return Photograph.of(torch.cat([ramp, ramp[..., :1]], dim=2).abs())


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves one second at each reading."""
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_no_held_out_pixel_is_trained_on(photo):
    trained, held = (set(map(tuple, x.tolist())) for x in (photo.inputs, photo.held_inputs))
    assert not trained & held
    assert len(trained | held) == 60 * 90


def test_a_run_stops_at_its_budget_learns_and_leaves_the_generator_alone(photo, ticking):
    before = torch.get_rng_state()
    short, long = (race.train(photo, plain, SETTING, seconds, 0) for seconds in (2, 101))
    assert long.steps == 100 * short.steps
    assert long.error < short.error
    assert torch.equal(before, torch.get_rng_state())


def test_a_race_runs_every_entrant_at_every_budget_and_seed(photo, ticking):
    heats = dict.fromkeys(itertools.product(["one", "same"], [2, 4]), (plain, SETTING))
    table = race.race(photo, heats, 2).set_index(["method", "seconds", "seed"]).sort_index()
    errors = table["error"]
    assert (10 ** (-table["psnr"] / 10)).tolist() == pytest.approx(errors.tolist())
    assert len(errors) == 8
    assert errors["one"].nunique() == 4
    assert errors["one"].to_dict() == pytest.approx(errors["same"].to_dict())


def test_tuning_walks_to_a_best_setting_whose_neighbours_were_all_tried_once():
    tried = []

    def error_of(setting):
        tried.append((setting["size"], setting["lr"]))
        size, rate = map(math.log2, tried[-1])
        return math.nan if size == 3 else (size - 7) ** 2 + (rate + size - 3) ** 2 / 2

    assert race.tune(error_of, {"size": 8, "lr": 0.25}) == {"size": 128, "lr": 2**-4}
    assert {(64, 2**-4), (256, 2**-4), (128, 2**-3), (128, 2**-5)} <= set(tried)
    assert len(tried) == len(set(tried))


def test_tuning_keeps_a_count_above_zero_and_a_fraction_below_one():
    best = race.tune(
        lambda setting: setting["size"] - setting["fraction"], {"size": 4, "fraction": 0.125}
    )
    assert best == {"size": 1, "fraction": 0.5}


@pytest.mark.parametrize(("goal", "seconds"), [(9, 1), (4, 2), (2, 4), (1, math.inf)])
def test_time_to_a_goal_is_read_off_log_axes(goal, seconds):
    assert time_to(goal, {4: 2, 1: 8}) == pytest.approx(seconds)
