"""Chapter 10's light and heavy training jobs, and a pool that runs several of them at once."""

import contextlib
import sys
import time
from collections.abc import Callable
from subprocess import PIPE, Popen

import torch
import torch.nn.functional as F

from stepwatch.teaching.models import mlp
from stepwatch.teaching.processes import child_environment

# The hidden width and the batch size. They are the same on every device, so that records compare.
WORKLOADS = {"light": (64, 64), "heavy": (2048, 1024)}


def workload(name: str, device: torch.device, widen: int = 1) -> tuple[Callable[[], None], int]:
    """Return a training step that starts from a batch in the host's memory, and the batch size."""
    width, size = WORKLOADS[name]
    model = mlp(784, widen * width, widen * width, 10).to(device)
    # With no learning, the weights' values and so the step's time stay the same.
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    inputs, labels = torch.randn(size, 784), torch.randint(10, (size,))

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()

    return step, size


class Jobs(contextlib.ExitStack):
    """Warmed-up processes with one CPU thread each, which end with the `with` block."""

    def __init__(self, count: int, device: torch.device, widen_heavy: int = 1) -> None:
        super().__init__()
        command = [sys.executable, "-m", __name__, str(device), str(widen_heavy)]
        self._processes: list[Popen[str]] = []
        environment = child_environment(OMP_NUM_THREADS="1")
        try:
            for _ in range(count):
                process = Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment)
                self._processes.append(self.enter_context(process))
                self.callback(process.kill)
            for process in self._processes:
                _read_reply(process)
        except BaseException:
            self.close()
            raise

    def rates(self, name: str, count: int, seconds: float) -> list[float]:
        """Return each job's samples per second while `count` of them train the workload `name`."""
        for process in self._processes[:count]:
            print(name, seconds, file=process.stdin, flush=True)
        return [float(_read_reply(process)) for process in self._processes[:count]]


def _read_reply(process: Popen[str]) -> str:
    if process.stdout and (line := process.stdout.readline()):
        return line
    raise RuntimeError(
        f"A job ended with status {process.wait()}. The device may lack the memory, "
        "or be in exclusive-process mode. Start fewer jobs."
    )


def _serve(device: torch.device, widen_heavy: int) -> None:
    """Be one job: for each line of input, train that workload for that long, and print the rate."""
    steps = {"light": workload("light", device), "heavy": workload("heavy", device, widen_heavy)}
    synchronize = torch.get_device_module(device).synchronize
    for step, _ in steps.values():
        step()
    synchronize()
    print("ready", flush=True)
    for line in sys.stdin:
        name, seconds = line.split()
        step, size = steps[name]
        samples, start = 0, time.perf_counter()
        while samples == 0 or time.perf_counter() - start < float(seconds):
            for _ in range(8 if device.type == "cuda" else 1):
                step()
                samples += size
            synchronize()
        print(samples / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    _serve(torch.device(sys.argv[1]), int(sys.argv[2]))
