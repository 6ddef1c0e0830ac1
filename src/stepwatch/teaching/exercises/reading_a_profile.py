"""Chapter 4's exercises."""

from collections.abc import Callable
from typing import Any

from torch.profiler import ProfilerAction


def busy_time(function: Callable[[list[tuple[int, int]]], float]) -> str | None:
    cases = [
        ([(0, 2), (5, 6)], 3, "The gap between two kernels is not busy."),
        ([(0, 4), (2, 6)], 6, "Kernels on two streams can overlap, and that time counts once."),
        ([(0, 9), (1, 2), (3, 4)], 9, "A short kernel can lie wholly inside a long one."),
        ([(5, 6), (0, 2)], 3, "A trace does not list its kernels in order."),
        ([], 0, "With no kernel, it is zero."),
    ]
    for kernels, expected, hint in cases:
        if (found := function(list(kernels))) != expected:
            return f"For {kernels} you give {found}, and not {expected}. {hint}"
    return None


def late_schedule(function: Callable[[int, int], Callable[[int], ProfilerAction]]) -> str | None:
    for first, count in [(10, 3), (100, 5)]:
        plan = function(first, count)
        actions = [plan(step) for step in range(3 * (first + count))]
        recorded = [step for step, action in enumerate(actions) if action.name.startswith("RECORD")]
        if len(recorded) > count and recorded[count] > recorded[count - 1] + 1:
            return "It records again later, and that would replace the first trace. See repeat=."
        if recorded != list(range(first, first + count)):
            return (
                f"Asked for {count} from step {first}, it records {recorded}. Warm-up steps count."
            )
        if actions[first - 1] != ProfilerAction.WARMUP:
            return "The first recorded step would pay for starting the profiler. Warm it up."
    return None


CHECKS: dict[str, Callable[[Any], str | None]] = {
    "busy-time": busy_time,
    "late-schedule": late_schedule,
}
