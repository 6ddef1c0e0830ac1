"""Judges for the exercises of chapter 9, on data loading."""

from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace

from stepwatch.teaching.exercises.cases import Case, Judge, first_miss

LOOP_TIME = [  # Arguments: load, step, workers, cores
    Case((8, 2, 0, 4), 10, "With no workers, loading and training take turns."),
    Case((8, 2, 2, 4), 4, "Workers load while the step runs, so the slower side sets the pace."),
    Case((8, 2, 8, 8), 2, "No number of workers beats the step itself."),
    Case((8, 1, 8, 2), 4, "Workers beyond the cores only take turns."),
]


def judge_shard(my_share: Callable[..., Iterable[int]]) -> str | None:
    files = list(range(19))
    workers = [SimpleNamespace(id=number, num_workers=3) for number in range(3)]
    for infos in (workers, [None]):
        try:
            shares = [list(my_share(files[:], info, rank, 2)) for rank in (0, 1) for info in infos]
        except AttributeError:
            if infos is workers:
                return "A worker's info has the attributes id and num_workers."
            return "With no workers, info is None, and a rank's one process reads its share."
        read = sorted(file for share in shares for file in share)
        if len(read) > len(set(read)):
            return "Several readers get the same file. Split by rank, and then by worker."
        if read != files:
            return f"Nobody reads {sorted(set(files) - set(read))}. Mind the remainder."
        if max(map(len, shares)) > min(map(len, shares)) + 2:
            return "Every file is read once, but some readers have far more than others."
    return None


JUDGES: dict[str, Judge] = {
    "loop-time": partial(first_miss, cases=LOOP_TIME),
    "shard": judge_shard,
}
