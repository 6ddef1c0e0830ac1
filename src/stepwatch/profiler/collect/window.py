"""A short profile of a run's last steps: how busy the GPU is, and which lines wait for it.

CUDA's profiling library stays attached after any profile, and can slow each later launch. So there
is a profile only where the run is about to be stopped, and no step is timed after it has begun.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from torch.autograd.profiler import KinetoStepTracker
from torch.profiler import ProfilerActivity, profile, record_function

from stepwatch._core.display import without_warning
from stepwatch._torch import profiler
from stepwatch.inspecting.traces.files import TraceError
from stepwatch.measuring.devices import wait_for
from stepwatch.profiler.collect.stacks import Place
from stepwatch.profiler.record import Record, Window

if TYPE_CHECKING:
    from stepwatch.inspecting.traces.result import Trace

LONGEST_PAUSE = 1.0  # seconds
NO_WINDOW = (
    "The GPU was not profiled, so a call that may wait for it is taken to be waiting. A profile "
    "needs CUDA, a limit such as --seconds 30, and a script with no profiler or CUDA graph."
)
# Two profilers cannot run at once, and a graph's replays have no step to end ours.
RIVAL = (
    r"\b(torch|autograd)\.profiler\b|from torch.* import .*\bprofiler\b|\bprofiler\s*=\s*(?!None)"
)
RIVAL += r"\S|\b(CUDAGraph|cuda\.graph|make_graphed_callables|graph_step)\("


class Profile:
    def __init__(self, record: Record, device: torch.device, wanted: bool) -> None:
        self._record, self._device = record, device
        self.is_wanted = wanted and device.type == "cuda" and not record.line_with(RIVAL)
        self._samples: list[tuple[Place, float]] = []
        self._starts: list[float] = []
        self._step = contextlib.ExitStack()
        self.running = False
        self.trace: Trace | None = None

    def can_start(self) -> bool:
        return profiler.is_free_to_profile()

    def begin_step(self) -> None:
        if not self._starts:
            on_gpu = [ProfilerActivity.CUDA] * (self._device.type == "cuda")
            self._profiler = profile(activities=[ProfilerActivity.CPU, *on_gpu])
            KinetoStepTracker.erase_step_count("ProfilerStep")  # or it would pass for a rival
            self._quietly(self._profiler.start)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._forked)
        self._step.close()
        self._step.enter_context(record_function(f"ProfilerStep#{len(self._starts)}"))
        self._starts.append(perf_counter())
        self.running = True

    def close(self) -> None:
        if self.running:
            self.running = False
            self._step.close()
            if perf_counter() - self._starts[-1] > LONGEST_PAUSE + 3 * self._record.step_seconds:
                self._starts.clear()  # It ran into validation, and says nothing of a step.
            self._quietly(self._profiler.stop)

    def _quietly(self, switch: Callable[[], None]) -> None:
        wait_for([self._device])
        own_gpu = torch.cuda.device(self._device if self._device.type == "cuda" else -1)
        with own_gpu, without_warning(".*Profiler clears"), profiler.without_profiler_chatter():
            switch()

    def _forked(self) -> None:
        if self.running:
            profiler.stop_recording_here()

    def note(self, place: Place, now: float) -> None:
        if self.running:
            self._samples.append((place, now))

    def finish(self) -> dict[Place, float] | None:
        """Each place's share of time spent waiting for the GPU, or None if there is no GPU."""
        on_cpu = self._device.type == "cpu"
        # The GPU may be what failed, and the script's own error is the one to show.
        with contextlib.suppress(TraceError, RuntimeError):
            if self.running:  # The run ended first, so the last step is not one.
                self.close()
                del self._starts[-1:]
            if self._starts:
                from stepwatch.inspecting.traces import events, reader

                self.trace = reader.summary_of(events.from_profiler(self._profiler), on_cpu)
                del self._profiler  # The fork handler keeps us alive.
        if on_cpu:
            return None
        if self.trace is None or not self.trace.kernel_count:
            self._record.notices.append(NO_WINDOW)
            return {}
        self._record.window = window_of(self.trace, len(self._starts))
        return waits_of(self.trace, self._starts[-1], len(self._starts) - 1, self._samples)


def window_of(trace: "Trace", steps: int) -> Window:
    device = max(trace.devices.values(), key=lambda each: each.busy_seconds)
    exposed = device.exposed_communication_seconds, device.exposed_transfer_seconds
    amounts = device.busy_seconds - sum(exposed), *exposed, device.idle["sync"], trace.kernel_count
    busy, communication, transfer, sync, kernels = (amount / steps for amount in amounts)
    return Window(busy, communication, transfer, sync, kernels, trace.top_kernels[0].name)


def waits_of(
    trace: "Trace", start: float, step: int, samples: list[tuple[Place, float]]
) -> dict[Place, float]:
    """That `step` began at `start` on our clock, which ties the samples to the trace."""
    waits, blocked = trace._lanes.waits, defaultdict(list)
    for place, now in samples:
        moment = trace._lanes.steps[step, 0] + 1e9 * (now - start)
        blocked[place].append(bool(((waits[:, 0] <= moment) & (moment <= waits[:, 1])).any()))
    return {place: sum(answers) / len(answers) for place, answers in blocked.items()}
