import pickle
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import stepwatch as sw
from stepwatch.inspecting import monitor
from stepwatch.inspecting.monitor import Reading, mean_of


class Nvml:
    """Stands in for pynvml. `fails` maps a function's name to its error code."""

    NVML_ERROR_NOT_SUPPORTED = 3

    class NVMLError(Exception):
        value = property(lambda self: self.args[0])

    def __init__(self):
        self.fails, self.calls = {}, []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *arguments))
            if name in self.fails:
                raise self.NVMLError(self.fails[name])
            return SimpleNamespace(gpu=40, used=2**30)

        return call


@pytest.fixture
def nvml(monkeypatch):
    fake = Nvml()
    fake.properties = SimpleNamespace(name="NVIDIA A100", uuid="1234")
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monkeypatch.setattr(monitor, "accelerators_in_use", lambda: [torch.device("cuda", 1)])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: fake.properties)
    return fake


def watched(**options):
    with sw.ResourceMonitor(**options) as found:
        sum(range(10**5))
    return found


def test_the_gpu_is_found_by_uuid_and_released(nvml):
    found = watched()
    assert (found.gpu_utilisation, found.peak_gpu_memory) == (pytest.approx(0.4), 2**30)
    assert ("nvmlDeviceGetHandleByUUID", "GPU-1234") in nvml.calls
    assert nvml.calls[-1] == ("nvmlShutdown",)


@pytest.mark.parametrize(
    ("spoil", "words", "memory"),
    [
        (lambda nvml: sys.modules.update(pynvml=None), "pip install nvidia-ml-py", None),
        (lambda nvml: nvml.fails.update(nvmlInit=12), "NVML says", None),
        (lambda nvml: nvml.fails.update(nvmlDeviceGetUtilizationRates=3), "MIG", 2**30),
        (lambda nvml: vars(nvml.properties).update(name="A100 MIG 1g.5gb"), "MIG slice", 2**30),
    ],
)
def test_what_cannot_be_read_is_unavailable_and_never_zero(nvml, spoil, words, memory):
    spoil(nvml)
    found = watched()
    assert (found.gpu_utilisation, found.peak_gpu_memory) == (None, memory)
    assert words in found.gpu_unavailable
    assert "GPU utilisation  unavailable" in repr(found)
    assert found.to_frame()["gpu_utilisation"].isna().all()


def test_the_thread_reads_in_the_background_and_ends_after_an_error(monkeypatch):
    before, read = threading.active_count(), threading.Event()
    monkeypatch.setattr(monitor.Gpu, "memory", lambda self: read.set())
    found = sw.ResourceMonitor(interval=0.01, device="cpu")
    with pytest.raises(KeyError), found:
        raise KeyError(read.wait(60))
    assert len(found.readings) >= 2
    assert found.peak_memory > 2**20
    assert threading.active_count() == before


def test_workers_count_and_one_that_ends_is_not_lost(fake, monkeypatch):
    def process(*times):
        memory = SimpleNamespace(rss=1000, uss=30)
        reads = {"memory_info": lambda: memory, "memory_full_info": lambda: memory}
        return SimpleNamespace(pid=1, cpu_times=lambda: times, **reads)

    parent, workers = process(1, 0, 0, 0), [process(5, 0, 0, 0)]
    parent.children = lambda recursive: workers
    monkeypatch.setattr(monitor.psutil, "Process", lambda pid=None: parent)
    monkeypatch.setattr(monitor, "time", SimpleNamespace(perf_counter=fake.clock))
    with sw.ResourceMonitor(interval=600, device="cpu") as found:
        fake.spend(2)
        parent.cpu_times = lambda: (3, 0, 6, 0)
        workers[:] = [process(1, 1, 0, 0)]
    assert found.cores == (2 + 1 + 2) / 2
    assert found.peak_memory == 1000 + 30  # and not what the worker shares


def test_a_mean_weighs_each_reading_by_its_time():
    readings = [Reading(3, 1, 0, None, None), Reading(1, 5, 0, 0.5, None)]
    assert (mean_of(readings, "cores"), mean_of(readings, "gpu_utilisation")) == (2, 0.5)


@pytest.mark.cuda
def test_a_real_gpu_gives_readings():
    pytest.importorskip("pynvml")
    held = torch.zeros(2**28, device="cuda")
    found = watched()
    if "MIG" not in torch.cuda.get_device_name():
        assert found.gpu_unavailable is None
        assert 0 <= found.gpu_utilisation <= 1
        assert found.peak_gpu_memory > held.nbytes


def test_a_monitor_can_be_pickled_while_it_runs_and_afterwards():
    with sw.ResourceMonitor() as running:
        with pickle.loads(pickle.dumps(running)) as copy:
            pass
        assert copy.readings
    assert pickle.loads(pickle.dumps(running)).readings == running.readings
