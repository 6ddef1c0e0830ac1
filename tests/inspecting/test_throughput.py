from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stepwatch as sw
from stepwatch.inspecting import throughput
from stepwatch.inspecting.batches import samples_in


@pytest.fixture
def meter(fake, monkeypatch):
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=fake.clock))
    return lambda **more: sw.ThroughputMeter(
        **{"warmup": 0, "synchronize": fake.synchronize} | more
    )


def batches(*sizes):
    return [torch.zeros(size) for size in sizes]


@pytest.mark.parametrize("resumed", [0, 10**6])
def test_every_micro_batch_counts_and_a_resumed_total_does_not(meter, fake, resumed):
    counter = meter()
    counter.load_state_dict({"format": 1, "total_samples": resumed})
    for _ in counter.watch(batches(8, 8, 8, 4)):
        fake.launch(0.25)
    assert counter.samples_per_second == 28
    assert counter.state_dict() == {"format": 1, "total_samples": resumed + 28}


def test_warm_up_loses_its_samples_and_its_queued_time(meter, fake):
    counter = meter(warmup=2)
    with counter:
        for size, seconds in [(100, 9), (100, 9), (10, 1), (10, 1)]:
            fake.launch(seconds)
            counter.update(size)
    assert (counter.samples_per_second, counter.total_samples) == (10, 220)


def test_it_waits_once_a_window(meter, fake):
    waits = []
    counter = meter(window=10, synchronize=lambda: waits.append(1))
    for _ in counter.watch(batches(*[1] * 35)):
        fake.spend(1)
    assert [each.batches for each in counter.windows] == [10, 10, 10, 5]
    assert len(waits) == 1 + 4


def test_validation_between_and_inside_epochs_is_left_out(meter, fake):
    def slow_loader():
        for batch in batches(4, 4):
            fake.spend(0.75)
            yield batch

    counter = meter()
    for _ in range(3):
        for _ in counter.watch(slow_loader()):
            fake.launch(0.25)
            with counter.paused():
                fake.launch(50)
        fake.launch(50)
    assert (counter.samples_per_second, counter.waiting_share) == (4, 0.75)
    assert repr(counter) == "4.00 samples/s over 6 batches, 75% of the time waiting for data"
    assert counter.to_frame()["samples_per_second"].tolist() == [4] * 3


def test_a_loop_that_breaks_keeps_its_last_batch(meter, fake):
    counter = meter()
    for number, _ in enumerate(counter.watch(batches(*[5] * 9))):
        fake.spend(1)
        if number == 2:
            break
    assert (counter.samples_per_second, counter.total_samples) == (5, 15)


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: tuple(zip(*rows, strict=True)),
        lambda rows: {"tokens": torch.zeros(7, len(rows))},
        lambda rows: torch.nested.nested_tensor([image for image, _ in rows]),
        list,
    ],
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_loaders_batch_size_shows_where_the_samples_are(meter, fake, collate):
    counter = meter()
    data = [(torch.zeros(3, 2, 2), {"boxes": torch.zeros(1, 4)})] * 13
    watched = counter.watch(torch.utils.data.DataLoader(data, 5, collate_fn=collate))
    for _ in watched:
        fake.spend(1)
    assert (counter.total_samples, len(watched)) == (13, 3)
    for _ in watched:
        fake.spend(1)
        break
    fake.spend(100)
    assert counter.samples_per_second == 18 / 4


def test_misuse_is_explained(meter):
    counter = meter()
    assert counter.samples_per_second is None
    with pytest.raises(RuntimeError, match="with meter"):
        counter.update(1)
    with pytest.raises(TypeError, match="samples=len"):
        list(counter.watch([1, 2]))
    with pytest.raises(ValueError, match="format 2"):
        counter.load_state_dict({"format": 2})
    with pytest.raises(ValueError, match="window must be"):
        meter(window=0)


@pytest.mark.cuda
def test_queued_gpu_work_is_in_the_window():
    counter, (start, end) = sw.ThroughputMeter(warmup=0), (torch.cuda.Event(True) for _ in "ab")
    for _ in counter.watch([torch.zeros(1, device="cuda")]):
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
    assert end.query()
    assert counter.windows[0].seconds >= 0.99 * start.elapsed_time(end) / 1000


@dataclass
class Pair:
    weights: torch.Tensor
    parts: dict


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(6, 2),
        (np.zeros((6, 2)), torch.tensor(1)),
        UserDict(mask=torch.zeros(3, 3), x=[torch.zeros(6)], y=torch.zeros(6)),
        Pair(torch.zeros(6), {"name": "x"}),
        list("abcdef"),
    ],
)
def test_a_batch_of_any_shape_is_counted(batch):
    assert samples_in(batch) == 6
