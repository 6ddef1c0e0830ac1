"""`sweep_workers`: a dataset's loading rate for each number of workers and of cores."""

import contextlib
import math
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from random import Random
from statistics import median
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stepwatch._core.arguments import check_count, check_positive
from stepwatch._core.display import without_warning
from stepwatch._core.progress import Progress
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.loaders import no_helpers_left
from stepwatch.inspecting.batches import SampleCounter
from stepwatch.inspecting.loaders import affinity, importable
from stepwatch.inspecting.loaders.feed import Feed
from stepwatch.inspecting.loaders.repeats import Copies, copies_by_workers
from stepwatch.inspecting.loaders.result import Loading, WorkerSweep
from stepwatch.measuring.machine import cpu_quota, usable_cores

Setting = tuple[int, int]  # cores and workers
WORKERS_ONLY = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")
TAKEN_FROM_A_LOADER = ("collate_fn", "pin_memory", "worker_init_fn", *WORKERS_ONLY)


def sweep_workers(
    dataset: Any,
    *,
    workers: Iterable[int] | None = None,
    cores: Iterable[int] | None = None,
    seconds: float = 1.0,
    rounds: int = 3,
    **options: Any,
) -> WorkerSweep:
    """Time loading alone, with no training, for each number of workers and of CPU cores.

    The wait for the first batch is timed apart from the steady rate. Afterwards the workers are
    gone, and this process's affinity, thread count and random generators are as they were.

    An ``IterableDataset`` that does not divide its work among the workers gives each sample once
    for each of them. Those repeats are left out of the rate, and such a setting is never the best.

    Args:
        dataset: A dataset, or a ``DataLoader`` whose dataset and settings are to be used.
        workers: The numbers of workers. The default is 0, 1, 2, 4 and so on, up to the cores.
        cores: The numbers of logical cores to pin the loader to. The default is all of them.
            Numbers beyond the machine's, or a container's quota, are left out with a notice.
        seconds: How long to time the steady rate, for each setting in each round. The start-up
            and the batches that workers fetch ahead come on top.
        rounds: How often to try each setting. Each round is in a fresh random order.
        **options: For the ``DataLoader``, such as ``batch_size`` or ``multiprocessing_context``.
    """
    check_positive(seconds, "seconds")
    rounds, available = check_count(rounds, "rounds"), _available_cores()
    dataset, options = _dataset_and_options(dataset, options)
    doubling = [2**power for power in range(available.bit_length())]
    workers = _counts([0, *doubling, available] if workers is None else workers, "workers", 0)
    cores, notices = _usable(_counts([available] if cores is None else cores, "cores", 1))
    copies: dict[int, Copies] = {}
    too_many_workers = "This DataLoader will create"
    with _preserved_generators(options), no_helpers_left(), without_warning(too_many_workers):
        if max(workers):
            sent = dataset, options.get("collate_fn"), options.get("worker_init_fn")
            importable.check_importable(sent, _context_of(options))
        if isinstance(dataset, IterableDataset) and max(workers) > 1:
            several = [count for count in workers if count > 1]
            copies = copies_by_workers(dataset, several, options, _context_of(options))
            notices += _copy_notices(copies)
            if all(copies.get(count, Copies()).are_repeats for count in workers):
                workers.insert(0, 1)
                notices.append("workers=1 was added, since every setting asked for has repeats.")
        trials = _run_trials(dataset, options, list(product(cores, workers)), rounds, seconds)

    size = _samples_in_an_epoch(_loader(dataset, options, 0, None))
    results = {}
    for (core_count, worker_count), by_round in trials.items():
        startup, rate_with_repeats = map(median, zip(*by_round, strict=True))
        copied = copies.get(worker_count, Copies())
        epoch = None if size is None else size * copied.epoch_ratio / rate_with_repeats
        if epoch is not None and worker_count and not options.get("persistent_workers"):
            epoch += startup
        rates = tuple(rate / copied.repeats for _, rate in by_round)
        results[core_count, worker_count] = Loading(
            core_count, worker_count, median(rates), startup, epoch, rates, copied.repeats
        )
    return WorkerSweep(results, _context_of(options).get_start_method(), tuple(notices))


def _run_trials(
    dataset: Any, options: dict[str, Any], settings: list[Setting], rounds: int, seconds: float
) -> dict[Setting, list[tuple[float, float]]]:
    """What `_trial` returns for each setting, in each round."""
    trials: dict[Setting, list[tuple[float, float]]] = {setting: [] for setting in settings}
    cpus, available, start = affinity.own_cpus(), _available_cores(), time.perf_counter()
    with contextlib.closing(Progress(seconds * rounds * len(settings))) as progress:
        for _ in range(rounds):
            for cores, workers in Random().sample(settings, len(settings)):
                progress.update(time.perf_counter() - start, "loading")
                pinned = cpus[:cores] if cpus and cores < available else None
                with affinity.only_on(pinned):
                    loader = _loader(dataset, options, workers, pinned)
                    trials[cores, workers].append(_trial(loader, seconds))
    return trials


def _copy_notices(copies: dict[int, Copies]) -> Iterator[str]:
    way_out = "Give each worker its share in __iter__, by torch.utils.data.get_worker_info()."
    if repeating := [count for count, each in copies.items() if each.are_repeats]:
        yield (
            f"With workers={repeating}, several workers give the same samples. The repeats are "
            f"left out of the rate, and none of these settings can be the best. {way_out}"
        )
    longer = [
        count for count, each in copies.items() if each.epoch_ratio > 1 and not each.are_repeats
    ]
    if longer:
        yield (
            f"With workers={longer}, an epoch has more samples than with one worker, and its time "
            "includes them. They were not seen to repeat, so they count in the rate. If they are "
            f"the same data, shuffled or augmented, divide it. {way_out}"
        )


@contextlib.contextmanager
def _preserved_generators(options: dict[str, Any]) -> Iterator[None]:
    sampler = options.get("sampler", getattr(options.get("batch_sampler"), "sampler", None))
    with preserved_randomness(), contextlib.ExitStack() as undo:
        for generator in (options.get("generator"), getattr(sampler, "generator", None)):
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
        yield


def _trial(loader: DataLoader[Any], seconds: float) -> tuple[float, float]:
    """The seconds to the first batch, and the steady samples per second."""
    feed, size_of = Feed(loader), SampleCounter(loader)
    try:
        batch, startup = feed.first()
        size_of(batch)
        # Workers that started early have batches ready, which would flatter the rate.
        for _ in range(loader.num_workers * (loader.prefetch_factor or 0) - 1):
            next(feed)
        start, samples = time.perf_counter(), 0
        while not samples or time.perf_counter() - start < seconds:
            # Batches arrive in bursts, one from each worker, so only whole bursts are timed.
            for _ in range(max(loader.num_workers, 1)):
                samples += size_of(next(feed)) or 1
        return startup, samples / (time.perf_counter() - start)
    except StopIteration:
        raise ValueError(
            "The dataset gave no batch in its second epoch, and a sweep needs many. Make its "
            "__iter__ start afresh at each call."
        ) from None
    finally:
        feed.close(persistent_too=True)  # The loader is ours.


def _loader(
    dataset: Any, options: dict[str, Any], workers: int, cpus: list[int] | None
) -> DataLoader[Any]:
    if not workers:
        kept = {name: value for name, value in options.items() if name not in WORKERS_ONLY}
        return DataLoader(dataset, **kept)
    # Persistent, so that the start-up stays out of the steady rate however short an epoch is.
    ours = {"persistent_workers": True, "multiprocessing_context": _context_of(options)}
    if cpus:
        ours["worker_init_fn"] = partial(affinity.pin_worker, cpus, options.get("worker_init_fn"))
    return DataLoader(dataset, num_workers=workers, **options | ours)


def _dataset_and_options(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "num_workers" in options:
        raise TypeError("The sweep sets num_workers. Give the numbers to try: workers=[0, 2, 4].")
    if not isinstance(source, DataLoader):
        is_dataset = hasattr(source, "__getitem__") or isinstance(source, IterableDataset)
        if not is_dataset or isinstance(source, str | bytes):
            raise TypeError(
                f"sweep_workers needs a Dataset or a DataLoader, not a {type(source).__name__}."
            )
        return source, options
    taken = {name: getattr(source, name) for name in TAKEN_FROM_A_LOADER}
    if source.batch_size is None and source.batch_sampler is not None:
        taken["batch_sampler"] = source.batch_sampler
    else:
        taken |= {"batch_size": source.batch_size, "drop_last": source.drop_last}
        if not isinstance(source.dataset, IterableDataset) and "shuffle" not in options:
            taken["sampler"] = source.sampler
    return source.dataset, taken | options


def _context_of(options: dict[str, Any]) -> Any:
    """The workers' multiprocessing context. The default start method is left open for the user."""
    default = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    context = options.get("multiprocessing_context") or default
    return multiprocessing.get_context(context) if isinstance(context, str) else context


def _counts(values: Iterable[int], name: str, least: int) -> list[int]:
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise ValueError(f"{name} is empty. Give some numbers, such as {name}=[1, 2].")
    return sorted({check_count(value, f"Each of {name}", least) for value in listed})


def _available_cores() -> int:
    """The cores that this process can keep busy. A container may see more than its quota."""
    return math.ceil(min(usable_cores(), cpu_quota()))


def _usable(cores: list[int]) -> tuple[list[int], list[str]]:
    """The numbers of cores that can be measured, and notices about the others."""
    available = _available_cores()
    if affinity.own_cpus() is None and cores != [available]:
        notice = "This system cannot pin a process to some cores, so all of them were used."
        return [available], [notice]
    lacking = [count for count in cores if count > available]
    if not lacking:
        return cores, []
    reason = f"this process can use only {available}"
    if available < usable_cores():
        reason = f"this process has a CPU quota of {cpu_quota():g}"
    kept = [count for count in cores if count <= available]
    return kept or [available], [f"Not measured: cores={lacking}, since {reason}."]


def _samples_in_an_epoch(loader: DataLoader[Any]) -> int | None:
    try:
        size, batches = SampleCounter(loader).batch_size, len(loader)
        if loader.batch_size and not isinstance(loader.dataset, IterableDataset):
            return min(batches * loader.batch_size, len(loader.sampler))  # type: ignore[arg-type]
        return batches * size if size else None
    except TypeError:  # It has no length.
        return None
