"""Chapter 9's exercises."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from stepwatch.teaching.exercises.cases import first_miss


def loop_time(function: Callable[[float, float, int, int], float]) -> str | None:
    cases = [
        ((8, 2, 0, 4), 10, "With no workers, loading and training take turns."),
        ((8, 2, 2, 4), 4, "Workers load while the step runs, so the slower side sets the pace."),
        ((8, 2, 8, 8), 2, "No number of workers beats the step itself."),
        ((8, 1, 8, 2), 4, "Workers beyond the cores only take turns."),
    ]
    return first_miss(function, cases)


def shard(function: Callable[[list[int], Any], Iterable[int]]) -> str | None:
    files = list(range(10))
    shares = [list(function(files, SimpleNamespace(id=id, num_workers=3))) for id in range(3)]
    seen = sorted(each for share in shares for each in share)
    if len(seen) > len(set(seen)):
        return "Several workers read the same file. Each has to take its own share, by its id."
    if seen != files:
        return f"Three workers leave out {sorted(set(files) - set(seen))}. Mind the remainder."
    if list(function(files, None) or []) != files:
        return "With no workers, info is None, and the one process reads everything."
    return None


CHECKS: dict[str, Callable[[Any], str | None]] = {"loop-time": loop_time, "shard": shard}
