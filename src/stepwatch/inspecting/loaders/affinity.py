"""Keeping this process, and the workers that it starts, to some of the machine's cores."""

import contextlib
import os
from collections.abc import Callable, Iterator

import psutil
import torch


def own_cpus() -> list[int] | None:
    """The cores that this process may use, or None where it cannot be pinned, as on macOS."""
    process = psutil.Process()
    return sorted(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None


@contextlib.contextmanager
def only_on(cpus: list[int] | None) -> Iterator[None]:
    """Pin every thread to these cores, and use no more threads than that. None does nothing."""
    if cpus is None:
        yield
        return
    threads, usual = torch.get_num_threads(), psutil.Process().cpu_affinity()
    earlier = {task.pid: _swap_affinity(task, cpus) for task in _tasks()}
    torch.set_num_threads(min(threads, len(cpus)))
    try:
        yield
    finally:
        for task in _tasks():  # A thread that started meanwhile inherited the narrow set.
            _swap_affinity(task, earlier.get(task.pid) or usual)
        torch.set_num_threads(threads)


def pin_worker(cpus: list[int], user_init: Callable[[int], None] | None, worker: int) -> None:
    """For a `worker_init_fn`. A fork server's children do not inherit our affinity."""
    psutil.Process().cpu_affinity(cpus)
    if user_init:
        user_init(worker)


def _tasks() -> Iterator[psutil.Process]:
    """What has an affinity of its own: each thread on Linux, and elsewhere the process."""
    ids = [thread.id for thread in psutil.Process().threads()] if psutil.LINUX else [os.getpid()]
    for id in ids:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield psutil.Process(id)


def _swap_affinity(task: psutil.Process, cpus: list[int]) -> list[int] | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        earlier: list[int] = task.cpu_affinity()
        task.cpu_affinity(cpus)
        return earlier
    return None
