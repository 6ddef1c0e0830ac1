"""Judges for the exercises of chapter 4, on reading a profile."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.profiler import ProfilerAction

from stepwatch.teaching import traces
from stepwatch.teaching.exercises.cases import Case, Judge, first_miss

# The one argument lists each kernel's start and end.
BUSY_CASES = [
    Case(([(0, 2), (5, 6)],), 3, "The gap between two kernels is not busy."),
    Case(([(0, 4), (2, 6)],), 6, "Kernels on two streams can overlap, and that time counts once."),
    Case(([(0, 9), (1, 2), (3, 4)],), 9, "A short kernel can lie wholly inside a long one."),
    Case(([(5, 6), (0, 2)],), 3, "A trace does not list its kernels in order."),
    Case(([],), 0, "With no kernel, it is zero."),
]
WRONG_CAUSE_HINTS = {
    "compute": "The kernels are long, but look at how much of their row is empty.",
    "overhead": "Overhead leaves many tiny gaps. These gaps are few, and long.",
    "sync": "The host does wait for the GPU, but then the GPU is busy. Look at the gaps.",
}


def judge_late_schedule(function: Callable[..., Callable[[int], ProfilerAction]]) -> str | None:
    for first, count in [(10, 3), (100, 5)]:
        schedule = function(first, count)
        actions = [schedule(step) for step in range(3 * (first + count))]
        recorded = [step for step, action in enumerate(actions) if action.name.startswith("RECORD")]
        if len(recorded) > count and recorded[count] > recorded[count - 1] + 1:
            return "It records again later, and that would replace the first trace. See repeat=."
        if recorded != list(range(first, first + count)):
            request = f"Asked for {count} from step {first}"
            return f"{request}, it records {recorded}. Warm-up steps count."
        if actions[first - 1] != ProfilerAction.WARMUP:
            return "The first recorded step would pay for starting the profiler. Warm it up."
    return None


def judge_unknown_trace(function: Callable[[], Any]) -> str | None:
    # Reading a trace needs msgspec, which the other chapters' exercises must do without.
    from stepwatch.inspecting.traces.reader import read_trace

    answer, trace = function(), read_trace(traces.UNKNOWN)
    if not isinstance(answer, tuple | list) or len(answer) != 2:
        return 'Return a cause and a number, such as "compute", 0.2.'
    cause, seconds = answer
    if cause != trace.bottleneck:
        return WRONG_CAUSE_HINTS.get(cause, 'Choose from "compute", "overhead", "sync" and "data".')
    if seconds > 100 * trace.loader_seconds:
        return "The cause is right. The trace's times are microseconds, and we asked for seconds."
    if abs(seconds / trace.loader_seconds - 1) > 0.1:
        return "The cause is right. Add up the lengths of all the host's bars that show it."
    return None


JUDGES: dict[str, Judge] = {
    "busy-time": partial(first_miss, cases=BUSY_CASES),
    "late-schedule": judge_late_schedule,
    "unknown-trace": judge_unknown_trace,
}
