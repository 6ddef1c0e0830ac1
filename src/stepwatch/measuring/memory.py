"""How much memory one call takes and how much is free, by the same rule on every device."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
import torch

from stepwatch._torch.operators import memory_of
from stepwatch._torch.profiler import allocations_of, running_profiler

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors could take. Other devices than CUDA's count as the host."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        allowed = int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss
        free = max(0, min(free, allowed))
    return free


def check_no_profiler() -> None:
    if running_profiler():
        raise ValueError(
            "peak_memory=True uses the profiler, and one is already running. "
            "Stop it, or leave peak_memory out."
        )


def peak_memory_of(fn: Callable[[], object]) -> int:
    """The most bytes that `fn` had allocated and not yet freed, on the accelerator if it used one.

    This follows the profiler's allocation events. Unlike `torch.cuda.max_memory_allocated`, they
    exist on a CPU too, and need no reset of a counter that the caller may be watching.
    """
    check_no_profiler()
    events = allocations_of(fn)
    used = {event.device for event in events if event.alloc_size > 0}
    devices = {device for device in used if device.type != "cpu"} or used
    return sum(_peak_of([event for event in events if event.device == each]) for each in devices)


def _peak_of(events: list[Any]) -> int:
    """The peak on one device, from its allocations and frees in order."""
    alive: set[int] = set()
    total = peak = 0
    preexisting = events[0].total_allocated - events[0].alloc_size
    for event in events:
        if event.alloc_size > 0:
            alive.add(event.ptr)
            total += event.alloc_size
            if event.device.type != "cpu":  # The profiler can leave CUDA's frees out.
                total = event.total_allocated - preexisting
            peak = max(peak, total)
        elif event.ptr in alive:
            alive.remove(event.ptr)
            total += event.alloc_size
        else:  # Freeing what was there before the call earns no credit.
            preexisting += event.alloc_size
    return peak


def saved_for_backward(forward: Callable[[], object], ignoring: Iterable[torch.Tensor]) -> int:
    """The bytes that autograd keeps from `forward`, apart from tensors that exist anyway."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided:
            storages[memory_of(tensor)] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    for tensor in ignoring:
        storages.pop(memory_of(tensor), None)
    return sum(storage.nbytes() for storage in storages.values())
