"""Whether the workers of an `IterableDataset` each give the same samples.

Equal samples prove nothing, since a dataset may hold some, and nor do different ones, since it may
augment them. So this counts an epoch where one is short enough, and otherwise compares the
beginnings of the workers' streams.
"""

import hashlib
import io
import os
import pickle
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from stepwatch._torch.loaders import WatchedInfo, stop_workers, watch_worker_info

# A probe of the streams ends after this long, or after this many samples from each worker.
PROBE_SECONDS = 1.0
MAX_SAMPLES = 10_000
# Fewer samples than this could match by chance, so a probe takes at least as many from each worker.
MIN_SAMPLES = 16
# A dataset that divides its work may pad the shares, or filter them at random.
LENGTH_TOLERANCE = 1.1
# Among samples that are this nearly all different, a match with another worker's is no accident.
DISTINCT_SHARE = 0.9
# Random draws match this often between two streams, and never within one, once in 1,000 probes.
MIN_MATCHES = 8

Fingerprint = tuple[bytes, ...]  # a hash of each field of a sample
Stream = list[Fingerprint]


@dataclass(frozen=True)
class Copies:
    """What some number of workers does to an epoch."""

    epoch_ratio: float = 1.0  # its samples, over those of an epoch with one worker
    are_repeats: bool = False  # whether the extra samples are the same ones again

    @property
    def repeats(self) -> float:
        return self.epoch_ratio if self.are_repeats else 1.0


@dataclass
class _Probe:
    """The samples that were read from a loader's workers."""

    streams: list[Stream]  # one for each worker
    has_ended: bool = False
    asked_for_id: bool = False

    @property
    def total(self) -> int:
        return sum(map(len, self.streams))

    @property
    def nonempty(self) -> list[Stream]:
        """The streams of the workers that had a shard."""
        return [stream for stream in self.streams if stream]


def copies_by_workers(
    dataset: Any, counts: list[int], options: Mapping[str, Any], context: Any
) -> dict[int, Copies]:
    """What each number of workers does to an epoch. Only workers iterate over the dataset."""

    def probe(workers: int, same_seeds: bool = False, epoch_size: int | None = None) -> _Probe:
        loader = DataLoader(
            dataset,
            options.get("batch_size") or 1,
            num_workers=workers,
            collate_fn=_collate_fingerprints,
            worker_init_fn=partial(_start_worker, options.get("worker_init_fn"), same_seeds),
            multiprocessing_context=context,
            timeout=options.get("timeout", 0),
        )
        return _read_streams(loader, epoch_size)

    single, found = probe(1), {}
    epoch_size = single.total if single.has_ended else None
    for workers in counts:
        seen = probe(workers, epoch_size=epoch_size)
        if epoch_size and seen.has_ended:
            found[workers] = _from_whole_epochs(seen, epoch_size)
        elif (different := _count_different(seen)) < len(seen.nonempty):
            found[workers] = Copies(len(seen.nonempty) / different, are_repeats=True)
        elif (
            isinstance(dataset, Sized)
            and not seen.asked_for_id
            # Workers that draw on one shared queue do not ask either, but their streams differ.
            and _all_begin_alike(probe(workers, same_seeds=True))
        ):
            are_repeats = _share_samples(seen.streams[0], seen.streams[1], are_whole=False)
            found[workers] = Copies(workers, are_repeats)
        else:
            found[workers] = Copies()
    return found


def _read_streams(loader: DataLoader[Any], epoch_size: int | None) -> _Probe:
    """Read for `PROBE_SECONDS`, or to the end if one worker's `epoch_size` is known."""
    workers, batches = loader.num_workers, iter(loader)
    probe, start = _Probe([[] for _ in range(workers)]), None
    most = (workers + 1) * epoch_size if epoch_size else workers * MAX_SAMPLES
    try:
        for worker, asked_for_id, fingerprints in batches:
            start = start or time.monotonic()
            probe.streams[worker] += fingerprints
            probe.asked_for_id |= asked_for_id
            is_late = not epoch_size and time.monotonic() - start > PROBE_SECONDS
            if probe.total > most or (is_late and probe.total >= workers * MIN_SAMPLES):
                return probe
        probe.has_ended = True
        return probe
    finally:
        stop_workers(loader, batches)


def _from_whole_epochs(seen: _Probe, epoch_size: int) -> Copies:
    if seen.total <= LENGTH_TOLERANCE * epoch_size:
        return Copies()
    first, *others = seen.nonempty
    are_repeats = any(_share_samples(first, other, are_whole=True) for other in others)
    return Copies(seen.total / epoch_size, are_repeats)


def _count_different(probe: _Probe) -> int:
    """How many of these unfinished streams are not plainly a copy of an earlier one."""
    different: list[Stream] = []
    for stream in probe.nonempty:
        # Shares of data that goes round in a cycle can be equal, but nobody chose shares here.
        may_compare_order = not probe.asked_for_id and len(set(stream)) > 1
        if not any(
            _overlap(stream, other) or (may_compare_order and _begin_alike(stream, other))
            for other in different
        ):
            different.append(stream)
    return len(different)


def _share_samples(one: Stream, other: Stream, are_whole: bool) -> bool:
    """Whether two workers that each run an epoch give the same data, and do not draw new data.

    An augmented sample is known by a field that stays as it was, such as its label.
    """

    def match(these: list[Any], those: list[Any]) -> bool:
        is_reordered = are_whole and Counter(these) == Counter(those)
        if is_reordered or _begin_alike(these, those) or _overlap(these, those):
            return True
        # The beginnings of two shuffles meet now and then. So do random draws, but those meet
        # just as often within one stream.
        are_unique = len(set(these)) == len(these) and len(set(those)) == len(those)
        return are_unique and len(set(these) & set(those)) >= MIN_MATCHES

    if match(one, other):
        return True
    fields = zip(zip(*one, strict=False), zip(*other, strict=False), strict=False)
    return any(len(set(these)) > 1 and match([*these], [*those]) for these, those in fields)


def _all_begin_alike(probe: _Probe) -> bool:
    return all(stream and _begin_alike(stream, probe.streams[0]) for stream in probe.streams)


def _begin_alike(these: list[Any], those: list[Any]) -> bool:
    return all(this == that for this, that in zip(these, those, strict=False))


def _overlap(these: list[Any], those: list[Any]) -> bool:
    """Whether most of one's samples are the other's too, although neither repeats its own."""
    for samples in (these, those):
        if len(samples) < MIN_SAMPLES or len(set(samples)) < DISTINCT_SHARE * len(samples):
            return False
    return len(set(these) & set(those)) > min(len(these), len(those)) / 2


def _start_worker(user_init: Callable[[int], None] | None, same_seeds: bool, worker: int) -> None:
    """For a `worker_init_fn`. With the same seeds, workers that run one epoch augment it alike."""
    watch_worker_info()
    if user_init:
        user_init(worker)
    if same_seeds:
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)


def _collate_fingerprints(samples: list[Any]) -> tuple[int, bool, Stream]:
    """A `collate_fn`: this worker, whether the dataset has asked for it, and the fingerprints."""
    info = cast(WatchedInfo, get_worker_info())
    return info.real.id, info.was_asked, [_fingerprint(sample) for sample in samples]


def _fingerprint(sample: Any) -> Fingerprint:
    if isinstance(sample, Mapping):
        sample = tuple(sample.values())
    return tuple(map(_hash_of, sample if isinstance(sample, tuple) else [sample]))


def _hash_of(field: Any) -> bytes:
    pickler = _ByValue(pickled := io.BytesIO())
    pickler.fast = True  # Otherwise the bytes depend on which equal parts are one object.
    try:
        pickler.dump(field)
    except Exception:  # What cannot be read matches nothing.
        return os.urandom(8)
    return hashlib.blake2b(pickled.getbuffer(), digest_size=8).digest()


class _ByValue(pickle.Pickler):
    """Pickles a tensor as its values alone, without its address or the rest of its storage."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            dense = thing.detach().to_dense().cpu().contiguous()
            return bytes, (dense.reshape(-1).view(torch.uint8).numpy().tobytes(),)
        return NotImplemented
