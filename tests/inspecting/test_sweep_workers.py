import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import stepwatch as sw
from stepwatch.inspecting.loaders import affinity, feed, sweep
from stepwatch.inspecting.loaders.result import Loading, WorkerSweep
from stepwatch.measuring.machine import usable_cores

QUICK = {"seconds": 0.01, "rounds": 1}
TINY = TensorDataset(torch.zeros(10, 2))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and affinity")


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
