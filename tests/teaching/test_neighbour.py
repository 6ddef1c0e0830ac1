import psutil
import pytest

from stepwatch.measuring.machine import usable_cores
from stepwatch.teaching.neighbour import noisy_neighbour


def test_no_process_outlives_an_interrupted_block():
    alive, before = [], set(psutil.Process().children())

    def interrupted():
        with noisy_neighbour(0.1):
            alive.extend(each.pid for each in set(psutil.Process().children()) - before)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert len(alive) == usable_cores()
    assert not any(map(psutil.pid_exists, alive))
