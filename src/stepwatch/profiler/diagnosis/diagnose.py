"""`diagnose`: check the request, run the experiments, and judge them."""

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from stepwatch._core.arguments import check_function, check_positive
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.settings import SavedSettings
from stepwatch.inspecting.verdict import bottleneck_of, in_words
from stepwatch.measuring.devices import Device, checked_device
from stepwatch.measuring.machine import describe_machine
from stepwatch.profiler.diagnosis.experiments import Experiments
from stepwatch.profiler.diagnosis.findings import findings_of, shares_of
from stepwatch.profiler.diagnosis.result import Diagnosis


def diagnose(
    step: Callable[[Any], object],
    loader: Iterable[Any],
    *,
    device: Device = None,
    seconds: float = 10.0,
) -> Diagnosis:
    """Find what limits a training loop, how much fixing it could gain, and what to try.

    It watches the loop as ``stepwatch run`` does. Then it times the loader alone and the step
    alone, lists the host syncs, and reads a short profile.

    **It runs real training steps**, many of them on repeated batches, so use a model that you can
    throw away. PyTorch's global settings and the global random generators are put back. What
    the step prints after its first call is hidden.

    Args:
        step: A function that takes one batch, moves it to the device and trains on it.
        loader: Any iterable of batches: tensors, or tuples, lists, dicts or objects that hold them.
            A short one is run again and again. An iterator is used up as far as needed.
        device: The device that the step uses. By default, every accelerator in use.
        seconds: The time budget. The first batch and two steps are run however long they take.
    """
    _check(step, loader)
    check_positive(seconds, "seconds")
    named = None if device is None else checked_device(device)
    with SavedSettings(), preserved_randomness():
        found = Experiments(step, loader, named, seconds).run()
    if found.both is None:
        found.notices.append(
            "Loader and step were not timed together, since the batches or the time ran out. Pass "
            "a loader that can start again, or raise seconds."
        )
    shares, samples = shares_of(found), [size for size, *_ in found.batches]
    counted = found.both and None not in samples
    return Diagnosis(
        bottleneck=bottleneck_of(shares),
        evidence=f"The loop's time: {in_words(shares)}.",
        findings=findings_of(found, shares, loader),
        shares=shares,
        step_seconds=found.step,
        loader_seconds=found.loader,
        loop_seconds=found.both,
        samples_per_second=fmean(samples) / found.both if counted else None,  # type: ignore[arg-type, operator]
        steps=found.steps,
        trace=found.trace,
        syncs=found.syncs,
        notices=tuple(found.notices),
        batches=tuple(found.batches),
        machine=describe_machine(found.device),
    )


def _check(step: Any, loader: Any) -> None:
    if isinstance(step, torch.nn.Module):
        raise TypeError("step must be a function, not a module. Write `def step(batch): ...`.")
    check_function(step, "step", "batch")
    is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if is_dataset or isinstance(loader, Mapping | str) or not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must be an iterable of batches, not a {type(loader).__name__}. Pass a "
            "DataLoader, a generator that has been called, or a list such as [batch]."
        )
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and torch.distributed.get_world_size() > 1:
        raise RuntimeError(
            "Each rank would run its own number of steps, and the job would hang. Diagnose the "
            "loop in one process, and give a rank's profile to read_trace for the communication."
        )
