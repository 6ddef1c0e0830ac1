"""A noisy neighbour: other processes that take the CPU in bursts."""

import contextlib
import sys
from collections.abc import Iterator
from subprocess import PIPE, Popen

from stepwatch.measuring.machine import usable_cores

# The processes share a seed and a start, so they burst together. Each ends when its standard input
# closes, so none can outlive a parent that was killed.
PROGRAM = """
import os, random, sys, threading, time

print("ready", flush=True)
sys.stdin.readline()
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
rng, mean_seconds, deadline = random.Random(0), float(sys.argv[1]), time.monotonic()
source, copy = bytearray(2**22), bytearray(2**22)
while True:
    deadline += rng.expovariate(1 / mean_seconds)
    time.sleep(max(0, deadline - time.monotonic()))
    deadline += rng.expovariate(1 / mean_seconds)
    while time.monotonic() < deadline:
        copy[:] = source
"""


@contextlib.contextmanager
def noisy_neighbour(burst_seconds: float) -> Iterator[None]:
    """Keep every core copying memory half of the time, in random bursts of this mean length."""
    command = [sys.executable, "-I", "-S", "-c", PROGRAM, str(burst_seconds)]
    with contextlib.ExitStack() as cleanup:
        inputs = []
        for _ in range(usable_cores()):
            process = cleanup.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0))
            cleanup.callback(process.kill)
            assert process.stdin is not None
            assert process.stdout is not None
            process.stdout.readline()  # Wait until it is ready.
            inputs.append(process.stdin)
        for pipe in inputs:
            pipe.write(b"go\n")
        yield
