import itertools
import math
import multiprocessing
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import stepwatch as sw
from stepwatch.inspecting.loaders import affinity, feed, repeats, sweep
from stepwatch.inspecting.loaders.result import Loading, WorkerSweep
from stepwatch.measuring.machine import usable_cores

QUICK = {"seconds": 0.01, "rounds": 1}
TINY = TensorDataset(torch.zeros(10, 2))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and affinity")


@pytest.fixture(autouse=True)
def no_quota(monkeypatch):
    monkeypatch.setattr(sweep, "cpu_quota", lambda: math.inf)


class Costly:
    """A millisecond a sample on the simulated clock, and a second for the very first."""

    def __init__(self, fake):
        self.fake = fake

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.fake.spend(0.001 if self.fake.now else 1.001)
        return {"x": torch.zeros(3)}


class Witness:
    def __init__(self, folder, fail=False):
        self.folder, self.fail = folder, fail

    def __len__(self):
        return 4

    def __getitem__(self, index):
        (self.folder / f"{len(os.sched_getaffinity(0))} cores {torch.get_num_threads()}").touch()
        return 1 / (not self.fail)


@pytest.fixture
def tidy():
    def state():
        cpus = {tuple(task.cpu_affinity()) for task in affinity._tasks()}
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        return cpus, children, torch.get_num_threads(), torch.get_rng_state().tolist()

    before = state()
    yield
    assert state() == before


def run_script(code, *arguments):
    command = [sys.executable, *(arguments or ("-c", code))]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_start_up_is_apart_from_the_rate_and_a_short_batch_counts_as_it_is(fake, monkeypatch):
    for module in (feed, sweep):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=fake.clock))
    found = sw.sweep_workers(DataLoader(Costly(fake), 4), workers=[0], rounds=1).best
    assert (found.startup_seconds, found.samples_per_second, found.epoch_seconds) == pytest.approx(
        (1.004, 1000, 0.01)
    )


@on_linux
@pytest.mark.parametrize(("persistent", "best"), [(False, 0), (True, 2)])
def test_no_workers_can_win_on_their_start_up(monkeypatch, persistent, best):
    def trial(loader, seconds):
        return (1.0, 200 + loader.num_workers) if loader.num_workers else (0.0, 100)

    monkeypatch.setattr(sweep, "_trial", trial)
    options = {"persistent_workers": persistent, "multiprocessing_context": "fork"}
    assert sw.sweep_workers(TINY, workers=[0, 2, 4], **options).best.workers == best


@on_linux
def test_loading_is_pinned_and_everything_is_put_back(tmp_path, tidy):
    options = {"multiprocessing_context": "fork", "shuffle": True, "prefetch_factor": 3}
    found = sw.sweep_workers(Witness(tmp_path), workers=[0, 2], cores=[1, 9999], **options, **QUICK)
    assert [each.name for each in tmp_path.iterdir()] == ["1 cores 1"]
    assert list(found) == [(1, 0), (1, 2)]
    assert "cores=[9999]" in found.notices[0]
    assert found.plot().get_xlabel() == "workers"


@on_linux
def test_a_dataset_that_raises_leaves_nothing_behind(tmp_path, tidy):
    with pytest.raises(ZeroDivisionError):
        sw.sweep_workers(
            Witness(tmp_path, True), workers=[2], cores=[1], multiprocessing_context="fork"
        )


def test_where_nothing_can_be_pinned_only_the_real_core_count_is_reported(monkeypatch):
    monkeypatch.setattr(affinity, "own_cpus", lambda: None)
    found = sw.sweep_workers(TINY, workers=[0], cores=[1, 2, 3], **QUICK)
    assert list(found) == [(usable_cores(), 0)]
    assert "cannot pin" in repr(found)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_fresh_workers_run_and_a_notebooks_class_is_explained(method):
    done = run_script(f"""
import multiprocessing.queues, time, psutil, torch, stepwatch as sw
# A queue's thread that is slow to end, as on a busy machine.
Queue, feed = multiprocessing.queues.Queue, multiprocessing.queues.Queue._feed
Queue._feed = staticmethod(lambda *arguments: (feed(*arguments), time.sleep(1.5)))
class Mine(list):
    pass
options = dict(workers=[1], seconds=0.01, rounds=1, multiprocessing_context="{method}")
tiny = torch.utils.data.TensorDataset(torch.zeros(9))
nested, too_short = (torch.utils.data.Subset(each, [99]) for each in (Mine([1]), tiny))
for dataset, more in [(nested, {{}}), (tiny, dict(collate_fn=lambda x: x)), (too_short, {{}})]:
    try:
        sw.sweep_workers(dataset, **options, **more)
    except (ValueError, IndexError) as error:
        print(str(error).splitlines()[0], psutil.Process().children(recursive=True))
print(sw.sweep_workers(tiny, **options).start_method, psutil.Process().children(recursive=True))
multiprocessing.set_start_method("spawn")
""")
    mine, nameless, failed, last = done.stdout.splitlines()
    assert "cannot import Mine, which comes from a notebook" in mine
    assert "comes from a lambda" in nameless
    assert failed.endswith("worker process 0. []")
    assert (last, done.stderr) == (f"{method} []", "")


def test_a_script_with_no_main_guard_is_explained(tmp_path):
    code = "import stepwatch as sw\nsw.sweep_workers([1], multiprocessing_context='spawn')"
    (tmp_path / "script.py").write_text(code)
    assert "Put the script's work under" in run_script(None, tmp_path / "script.py").stderr


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def test_a_stream_has_a_rate_and_no_epoch_time():
    found = sw.sweep_workers(DataLoader(Stream(range(5)), 2), workers=0, **QUICK)
    assert found.best.epoch_seconds is None
    assert "unknown" in found._repr_html_()


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        ([], {}, "is empty"),
        (TINY, {"batch_size": 11, "drop_last": True}, "drop_last"),
        (Stream(iter([1])), {}, "second epoch"),
        (TINY, {"num_workers": 2}, r"workers=\[0"),
        (TINY, {"cores": [0]}, "Each of cores"),
        (TINY, {"cores": []}, "cores is empty"),
        ("data/train", {}, "needs a Dataset"),
        (iter([1]), {}, "needs a Dataset"),
    ],
)
def test_bad_requests_are_explained(dataset, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sw.sweep_workers(dataset, workers=[0], **QUICK, **options)


def test_the_best_is_on_the_most_cores():
    rows = [Loading(c, w, 100 * c * w, 0, None, (1,)) for c in (1, 2) for w in (1, 2)]
    assert WorkerSweep({(row.cores, row.workers): row for row in rows}, "fork", ()).best is rows[3]


def test_a_loaders_own_generator_is_put_back():
    generator = torch.Generator()
    before = generator.get_state()
    sw.sweep_workers(DataLoader(TINY, shuffle=True, generator=generator), workers=[0], **QUICK)
    assert torch.equal(before, generator.get_state())


class Endless(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


class Finite(Endless):
    def __init__(self, samples, size):
        self.samples, self.size = samples, size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.samples(self.size))


def share_of(size):
    """This worker's part of `range(size)`."""
    info = get_worker_info()
    return range(size * info.id // info.num_workers, size * (info.id + 1) // info.num_workers)


def shuffled(size):
    order = list(range(size))
    random.shuffle(order)
    return order


FINE, REPEATS, LONGER = (1, False), (2, True), (2, False)
EPOCHS = {
    "not divided": (range, REPEATS),
    "shuffled": (shuffled, REPEATS),
    "augmented": (lambda size: ({"x": torch.rand(2), "y": n % 7} for n in range(size)), REPEATS),
    "views of a tensor": (lambda size: torch.arange(2.0 * size).view(-1, 2), REPEATS),
    "equal, not divided": (lambda size: [0] * size, REPEATS),
    "divided": (share_of, FINE),
    "equal, divided": (lambda size: (torch.zeros(2) for _ in share_of(size)), FINE),
    "in a cycle, divided": (lambda size: (n % 5 for n in share_of(size)), FINE),
    "random, divided": (lambda size: (torch.rand(2) for _ in share_of(size)), FINE),
    "one shard": (lambda size: range(size) if get_worker_info().id == 0 else [], FINE),
    "random": (lambda size: ((torch.rand(2), 0) for _ in range(size)), LONGER),
}
STREAMS = {
    "counting": (itertools.count, REPEATS),
    "cycling": (lambda: itertools.cycle(range(5)), REPEATS),
    "random": (lambda: iter(random.random, None), FINE),
    "dice": (lambda: iter(lambda: random.randrange(6), None), FINE),
    "constant": (lambda: itertools.repeat(0), FINE),
    "divided": (lambda: itertools.count(get_worker_info().id, 2), FINE),
}


@pytest.fixture
def copies_of(monkeypatch):
    monkeypatch.setattr(repeats, "MAX_SAMPLES", 200)
    monkeypatch.setattr(repeats, "PROBE_SECONDS", math.inf)

    def find(dataset, workers=2):
        torch.manual_seed(0)  # from which the workers get their seeds
        found = repeats.copies_by_workers(dataset, [workers], {"batch_size": 10}, "fork")[workers]
        return found.epoch_ratio, found.are_repeats

    return find


@on_linux
@pytest.mark.parametrize("size", [40, 1000], ids=["read whole", "too long to read"])
@pytest.mark.parametrize("name", EPOCHS)
def test_an_epoch_that_each_worker_repeats_is_told_from_others(name, size, copies_of):
    samples, expected = EPOCHS[name]
    assert copies_of(Finite(samples, size)) == expected


@on_linux
@pytest.mark.parametrize("name", STREAMS)
def test_an_endless_stream_repeats_only_if_its_workers_give_the_same(name, copies_of):
    samples, expected = STREAMS[name]
    assert copies_of(Endless(samples)) == expected


@on_linux
def test_workers_that_share_a_counter_need_not_ask_who_they_are(copies_of):
    counter = multiprocessing.get_context("fork").Value("i", 0)

    def from_one_counter(size):
        while counter.value < size:
            with counter.get_lock():
                counter.value += 1
                taken = counter.value
            yield taken

    assert copies_of(Finite(from_one_counter, 10**6)) == FINE


@on_linux
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_two_shards_for_four_workers_come_twice(copies_of):
    dataset = Finite(lambda size: range(get_worker_info().id % 2, size, 2), 1000)
    assert copies_of(dataset, 4) == REPEATS


@pytest.fixture
def steady_workers(monkeypatch):
    """Each worker gives 100 samples a second, and the main process 90."""
    monkeypatch.setattr(sweep, "_trial", lambda loader, _: (0.0, 100 * loader.num_workers or 90))
    return {"batch_size": 10, "rounds": 1, "multiprocessing_context": "fork"}


@on_linux
def test_repeats_are_not_throughput(steady_workers, tidy):
    found = sw.sweep_workers(Finite(range, 200), workers=[0, 1, 2], **steady_workers)
    two = found[usable_cores(), 2]
    assert (two.samples_per_second, two.rates, two.epoch_seconds, two.repeats) == (
        100,
        (100,),
        2,
        2,
    )
    assert found.best.workers == 1
    assert "each sample 2 times" in repr(found)
    assert "get_worker_info" in found.notices[0]


@on_linux
def test_a_divided_dataset_keeps_its_gain(steady_workers):
    found = sw.sweep_workers(Finite(share_of, 200), workers=[1, 2], **steady_workers)
    assert (found.best.workers, found.best.epoch_seconds, found.notices) == (2, 1, ())


@on_linux
def test_a_random_epoch_keeps_its_rate_and_is_as_long_as_it_is(steady_workers):
    found = sw.sweep_workers(Finite(EPOCHS["random"][0], 200), workers=[2], **steady_workers).best
    assert (found.samples_per_second, found.epoch_seconds, found.repeats) == (200, 2, 1)


@on_linux
def test_one_worker_is_tried_if_every_setting_repeats(steady_workers):
    assert sw.sweep_workers(Finite(range, 200), workers=[2], **steady_workers).best.workers == 1


def test_a_setting_that_repeats_is_not_the_best_even_if_it_is_the_quickest():
    rows = {(1, 1): Loading(1, 1, 100, 0, 2, (100,)), (1, 2): Loading(1, 2, 200, 0, 1, (200,), 2)}
    assert WorkerSweep(rows, "fork", ()).best.workers == 1


@on_linux
def test_a_containers_quota_limits_the_cores_and_the_workers(steady_workers, monkeypatch):
    monkeypatch.setattr(sweep, "usable_cores", lambda: 64)
    monkeypatch.setattr(sweep, "cpu_quota", lambda: 1.5)
    assert list(sw.sweep_workers(TINY, **steady_workers)) == [(2, 0), (2, 1), (2, 2)]
    found = sw.sweep_workers(TINY, workers=[0], cores=[2, 8], **steady_workers)
    assert list(found) == [(2, 0)]
    assert found.notices == ("Not measured: cores=[8], since this process has a CPU quota of 1.5.",)
