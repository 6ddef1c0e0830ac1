import random
import time

import pytest
import torch

from stepwatch.measuring.machine import usable_cores
from tests.simulated import SimulatedDevice


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    # Two chapters at once may not fit in a GPU's memory.
    return 1 if torch.cuda.is_available() else min(usable_cores(), 4)


def pytest_configure(config):
    if config.getoption("nbval_lax", False):
        from nbval import kernel

        start = kernel.start_new_kernel

        # Jupyter picks a kernel's ports before the kernel binds them, so another worker can take
        # one in between. No cell has run by then.
        def start_with_a_second_try(**options):
            try:
                return start(**options)
            except RuntimeError:
                return start(**options)

        kernel.start_new_kernel = start_with_a_second_try


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "site":
            item.add_marker(pytest.mark.integration)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture
def fake(monkeypatch):
    """A simulated device, whose clock is the only one that stepwatch sees."""
    device = SimulatedDevice()

    class FakeTime:
        perf_counter = staticmethod(device.clock)
        get_clock_info = staticmethod(time.get_clock_info)

    monkeypatch.setattr("stepwatch.measuring.clock.time", FakeTime)
    return device


@pytest.fixture
def seeded_order(monkeypatch):
    """Make the order of the rounds repeatable, for tests that count chance events."""
    shared = random.Random(0)
    monkeypatch.setattr("stepwatch.measuring.runner.Random", lambda: shared)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
