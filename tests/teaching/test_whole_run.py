"""The data, jobs and records that the chapters on the whole run use."""

import json
import pickle

import psutil
import pytest
import torch
from PIL import Image

from stepwatch.teaching import photos, recorded
from stepwatch.teaching.jobs import Jobs


def test_the_photos_are_real_jpegs_and_a_lost_one_is_written_again(tmp_path):
    training, held = photos.on_disk(tmp_path)
    assert (len(training), len(held)) == (1437, 360)
    assert not set(training.paths) & set(held.paths)
    with Image.open(held.paths[0]) as file:
        assert (file.format, file.size) == ("JPEG", (256, 256))
    content = held.paths[0].read_bytes()
    held.paths[0].unlink()
    assert photos.on_disk(tmp_path)[1].paths[0].read_bytes() == content

    image, label = pickle.loads(pickle.dumps(training))[0]
    assert not torch.equal(image, training[0][0])
    small, labels = training.first(2).in_memory()
    assert labels[0] == label
    for augmented in (image, photos.rotated(small / 255)[0]):
        assert 0 < (augmented - small[0] / 255).abs().mean() < 0.15


def test_jobs_run_together_and_are_gone_afterwards(device):
    before = psutil.Process().children()
    with Jobs(2, device) as pool:
        assert len(psutil.Process().children()) == len(before) + 2
        rates = pool.rates("light", 2, 0.01)
        assert [rate > 0 for rate in rates] == [True, True]
        with pytest.raises(RuntimeError, match="A job ended with status 1"):
            pool.rates("no such workload", 1, 0.01)
    assert psutil.Process().children() == before


def test_figures_are_found_by_claim_and_hardware(tmp_path):
    claims = [{"id": "a", "figures": {"value": 2}}, {"id": "b", "figures": {}}]
    record = {"format": 1, "hardware": "T4", "chapters": {"one": {"claims": claims}}}
    (tmp_path / "t4.json").write_text(json.dumps(record))
    assert recorded.figures_of("a", tmp_path) == {"T4": {"value": 2}}
    assert recorded.figures_of("b", tmp_path) == recorded.figures_of("a", tmp_path / "no") == {}
