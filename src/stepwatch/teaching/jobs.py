"""Training jobs in processes of their own, which can be told to run at the same time."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F

from stepwatch.measuring.devices import wait_for
from stepwatch.teaching.models import mlp

# The hidden width and the batch size. They are the same on every device, so that records compare.
WORKLOADS = {"light": (64, 64), "heavy": (2048, 1024)}
STEPS_PER_WAIT = 8


def workload(name: str, device: torch.device, widen: int = 1) -> tuple[Callable[[], None], int]:
    """A training step that starts from a batch in the host's memory, and that batch's size."""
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


class Jobs:
    """Processes that wait, warmed up, with one CPU thread each. They end with the `with` block."""

    def __init__(self, count: int, device: torch.device, widen_heavy: int = 1) -> None:
        self._count, self._arguments = count, [str(device), str(widen_heavy)]
        self._processes: list[subprocess.Popen[str]] = []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        command = [sys.executable, "-m", __name__, *self._arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        with self._stack as stack:
            for _ in range(self._count):
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                process = subprocess.Popen(command, text=True, env=environment, **pipes)  # type: ignore[call-overload]
                self._processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            for process in self._processes:
                self._answer(process)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def rates(self, name: str, count: int, seconds: float) -> list[float]:
        """Each job's samples per second, when this many of them train at once."""
        for process in self._processes[:count]:
            print(name, seconds, file=process.stdin, flush=True)
        return [float(self._answer(process)) for process in self._processes[:count]]

    @staticmethod
    def _answer(process: "subprocess.Popen[str]") -> str:
        if line := process.stdout and process.stdout.readline():
            return line
        raise RuntimeError(
            f"A job ended with status {process.wait()}. The device may lack the memory, "
            "or be in exclusive-process mode. Start fewer."
        )


def _serve(device: torch.device, widen_heavy: int) -> None:
    steps = {"light": workload("light", device), "heavy": workload("heavy", device, widen_heavy)}
    for step, _ in steps.values():
        step()
    wait_for([device])
    print("ready", flush=True)
    for line in sys.stdin:
        name, seconds = line.split()
        (step, size), samples, start = steps[name], 0, time.perf_counter()
        while not samples or time.perf_counter() - start < float(seconds):
            for _ in range(1 if device.type == "cpu" else STEPS_PER_WAIT):
                step()
                samples += size
            wait_for([device])
        print(samples / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    _serve(torch.device(sys.argv[1]), int(sys.argv[2]))
