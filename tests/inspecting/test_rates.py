"""Whatever the batches, the breaks and the periodic costs, a rate is samples over seconds."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import stepwatch as sw
from stepwatch.inspecting import throughput
from stepwatch.inspecting.loaders import feed, sweep
from stepwatch.profiler.collect import loop, watcher
from tests.simulated import SimulatedDevice

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
sizes = st.lists(st.integers(1, 256), min_size=1, max_size=12)
LAYOUTS = {
    "batch first": lambda size, length: torch.zeros(size, length),
    "time first": lambda size, length: torch.zeros(length, size),
    "time first, with labels": lambda size, length: (torch.zeros(length, size), torch.zeros(size)),
    "dict": lambda size, length: {"ids": torch.zeros(size, length), "y": torch.zeros(size)},
    "one entry for each": lambda size, length: [(torch.zeros(length, 3), 0)] * size,
}


@contextlib.contextmanager
def simulated():
    fake = SimulatedDevice()
    with contextlib.ExitStack() as stack:
        for module in (throughput, feed, sweep):
            stack.enter_context(
                mock.patch.object(module, "time", SimpleNamespace(perf_counter=fake.clock))
            )
        for module in (loop, watcher):
            stack.enter_context(mock.patch.object(module, "perf_counter", fake.clock))
        yield fake


@seeded
@given(sizes, st.integers(0, 3), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_the_meter_counts_uneven_batches_and_periodic_costs(sizes, warmup, window, period, queued):
    with simulated() as fake:
        meter = sw.ThroughputMeter(warmup=warmup, window=window, synchronize=fake.synchronize)
        done = []
        for _ in range(4):
            for batch in meter.watch(map(torch.zeros, sizes)):
                done.append((len(batch), 1e-3 * len(batch) + 0.5 * (len(done) % period == 0)))
                (fake.launch if queued else fake.spend)(done[-1][1])
            fake.launch(100)
    samples, seconds = map(sum, zip(*done[warmup:], strict=True))
    assert meter.samples_per_second == pytest.approx(samples / seconds)
    assert meter.total_samples == 4 * sum(sizes)


@seeded
@given(
    st.lists(st.integers(1, 30), min_size=2, max_size=4),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
)
def test_time_after_a_break_never_counts(stops, window, held, queued):
    with simulated() as fake:
        meter = sw.ThroughputMeter(warmup=2, window=window, synchronize=fake.synchronize)
        holders = []
        for stop in [12, *stops]:
            holders.append(enumerate(meter.watch([torch.zeros(10)] * 40), 1))
            for number, _ in holders[-1]:
                (fake.launch if queued else fake.spend)(0.01)
                if number == stop:
                    break
            if not held:
                holders.clear()
            fake.spend(0.5)
        holders.clear()
    assert meter.total_samples == 10 * (12 + sum(stops))
    assert meter.to_frame()["samples_per_second"].tolist() == pytest.approx(
        [1000] * len(meter.windows)
    )
    assert meter.windows


@seeded
@given(
    st.sampled_from(list(LAYOUTS)),
    st.integers(2, 9),
    st.lists(st.integers(1, 12), min_size=1, max_size=6),
    st.integers(0, 8),
)
def test_samples_are_found_in_every_layout(layout, size, lengths, short):
    count, lengths = size * len(lengths) - short % size, [13, *lengths]
    count, waiting = count + size, iter(lengths)
    loader = DataLoader(
        range(count), size, collate_fn=lambda rows: LAYOUTS[layout](len(rows), next(waiting))
    )
    meter = sw.ThroughputMeter()
    list(meter.watch(loader))
    assert meter.total_samples == count


@pytest.mark.parametrize("lengths", [(8, 30, 50, 20, 40), (8, 5, 3, 8, 2), (8, 8, 8, 8, 8)])
def test_a_first_batch_that_is_square_settles_nothing(lengths):
    waiting, meter = iter(lengths), sw.ThroughputMeter()
    list(meter.watch(DataLoader(range(40), 8, collate_fn=lambda _: torch.zeros(next(waiting), 8))))
    assert meter.total_samples == 40


@settings(seeded, max_examples=15)
@given(sizes, st.sampled_from([0, 1e-3]), st.integers(1, 5))
def test_a_diagnosis_counts_every_batch(sizes, wait, period):
    with simulated() as fake:
        calls = itertools.count()

        class Loader:
            def __iter__(self):
                for size in sizes:
                    fake.spend(wait)
                    yield torch.zeros(size)

        def step(batch):
            fake.spend(1e-3 * len(batch) + 0.01 * (1 + (next(calls) % period == 0)))

        found = sw.diagnose(step, Loader(), seconds=20)
    samples, _, seconds = map(sum, zip(*found.batches, strict=True))
    assert found.samples_per_second == pytest.approx(samples / seconds)
    epoch = sum(1e-3 * size + wait + 0.01 * (1 + 1 / period) for size in sizes)
    assert found.samples_per_second == pytest.approx(sum(sizes) / epoch, rel=0.1)


@seeded
@given(st.integers(1, 40), st.integers(1, 9))
def test_a_sweep_counts_a_short_last_batch(count, size):
    with simulated() as fake:

        class Rows:
            def __len__(self):
                return count

            def __getitem__(self, index):
                fake.spend(0.002)
                return torch.zeros(size)

        found = sw.sweep_workers(Rows(), workers=[0], batch_size=size, seconds=0.1, rounds=1)
    assert found.best.samples_per_second == pytest.approx(500)
