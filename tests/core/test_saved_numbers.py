"""A saved result with an impossible number is refused, with the name of its file and its field."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch._core import saving

RELEASE_2 = Path(__file__).parents[1] / "release_2"
TIMING = {
    "median": 0.5,
    "samples": [0.5, 0.5],
    "calls_per_block": 1,
    "first_call": 0.5,
    "device_samples": [],
    "peak_memory": None,
    "notices": [],
    "interval": [0, "inf"],
}
MACHINE = {"cpu": "Xeon", "cores": 2, "threads": 2, "accelerator": None, "versions": {}}
COMMON = {"format": 1, "notices": [], "where": "on the CPU", "machine": MACHINE}
# A variant's name is no field's, so it excuses nothing.
ENTRIES = {"loss": TIMING | {"speedup": 1, "verdict": "same"}}
TEXTS = {
    "measurement": json.dumps(COMMON | TIMING | {"kind": "Measurement"}),
    "comparison": json.dumps(
        COMMON | {"kind": "Comparison", "entries": ENTRIES, "baseline": "loss", "margin": 0.02}
    ),
    "diagnosis": (RELEASE_2 / "diagnosis.json").read_text("utf-8"),
    "run": (RELEASE_2 / "run.json").read_text("utf-8"),
}


@pytest.fixture
def load_with(tmp_path):
    def load(kind, keys, value):
        part = saved = json.loads(TEXTS[kind])
        for key in keys[:-1]:
            part = part[key]
        part[keys[-1]] = value
        path = tmp_path / "result.json"
        path.write_text(json.dumps(saved))
        return sw.load(path)

    return load


@pytest.mark.parametrize("value", [math.nan, "nan", "inf", -math.inf, -1e-9])
@pytest.mark.parametrize(
    ("kind", "keys", "place"),
    [
        ("measurement", ["median"], "$.median"),
        ("measurement", ["samples", 1], "$.samples[1]"),
        ("measurement", ["interval", 0], "$.interval[0]"),
        ("comparison", ["entries", "loss", "speedup"], "$.entries['loss'].speedup"),
        ("diagnosis", ["shares", "data"], "$.shares['data']"),
        ("diagnosis", ["trace", "top_kernels", 0, "seconds"], "$.trace.top_kernels[0].seconds"),
        ("run", ["step_seconds"], "$.step_seconds"),
        ("run", ["_records", 0, "costs", 0, "seconds"], "$._records[0].costs[0].seconds"),
    ],
)
def test_an_impossible_time_or_share_is_named(load_with, kind, keys, place, value):
    with pytest.raises(ValueError, match=rf"result\.json is damaged: `{re.escape(place)}` is"):
        load_with(kind, keys, value)


@pytest.mark.parametrize(
    ("kind", "keys", "value", "words"),
    [
        ("run", ["steps"], -1, "steps` is -1"),
        ("run", ["steps"], 10**400, "steps` is 1000"),
        ("measurement", ["interval", 1], "nan", r"interval\[1\]` is nan"),
        ("measurement", ["interval", 1], "-inf", r"interval\[1\]` is -inf"),
        ("diagnosis", ["trace", "_lanes", "steps"], [[5, 3]], "end before its start.*steps"),
        ("diagnosis", ["trace", "_lanes", "steps"], [[0, math.inf]], "whole nanoseconds.*steps"),
        ("diagnosis", ["syncs"], {"found": []}, "`method`.*syncs"),
        ("comparison", ["baseline"], "absent", "do not fit together.*absent"),
        ("run", ["_records"], [], "do not fit together"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_other_damage_is_named(load_with, kind, keys, value, words):
    with pytest.raises(ValueError, match=rf"result\.json is damaged: .*{words}"):
        load_with(kind, keys, value)


def test_an_open_interval_and_a_share_that_rounding_took_below_zero_are_kept(load_with):
    assert load_with("measurement", ["median"], 0.25).interval == (0, math.inf)
    assert load_with("diagnosis", ["shares", "data"], -1e-17).shares["data"] == -1e-17


@dataclass
class Training(saving.Saveable):
    seconds: float
    first_losses: list[float]


def test_a_loss_may_be_any_number(tmp_path):
    path = tmp_path / "training.json"
    Training(1.0, [-2.0, math.inf, math.nan]).save(path)
    assert str(saving.read(path, [Training]).first_losses) == "[-2.0, inf, nan]"
