"""Counting the samples in a batch of any shape: tensors in tuples, lists, dicts and objects."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler

from stepwatch._torch.loaders import loaders_in_zip, mode_of_combined

SizeOf = Callable[[Any], int | None]
LAYOUTS = ["batch first", "lists as fields", "time first", "list of samples"]  # likeliest first


def _leaves_of(batch: Any, seen: set[int] | None = None) -> Iterator[Tensor | np.ndarray]:
    seen = set() if seen is None else seen
    if isinstance(batch, Tensor | np.ndarray):
        yield batch
    elif id(batch) not in seen and not callable(batch):
        seen.add(id(batch))
        if not isinstance(batch, Mapping | tuple | list):
            batch = getattr(batch, "__dict__", {})
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves_of(part, seen)


def samples_in(batch: Any) -> int | None:
    """The commonest first dimension in the batch, and on a tie the first. None if there is none."""
    sizes = Counter(_size(leaf, 0) for leaf in _leaves_of(batch) if leaf.ndim)
    if sizes:
        return int(sizes.most_common(1)[0][0])
    is_texts = isinstance(batch, tuple | list) and all(isinstance(each, str) for each in batch)
    return len(batch) if is_texts else None


def checked_size(batch: Any, size_of: SizeOf, way_out: str) -> int:
    if (size := size_of(batch)) is None:
        raise TypeError(
            f"This batch, a {type(batch).__name__}, holds no tensor to take its size from. "
            f"Say how to count it: {way_out}."
        )
    return size


class SampleCounter:
    """Counts the samples in the batches of a loader, a `CombinedLoader` or a `zip` of loaders.

    Some batches are time-first, and some are tuples with an entry for each sample. Where the loader
    states its `batch_size`, each batch rules out the layouts that give a size it cannot have.
    """

    def __init__(self, loader: object) -> None:
        self._count_several = _counter_of_several(loader)
        sampler = getattr(loader, "batch_sampler", None)
        stated = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
        self.batch_size = stated if isinstance(stated, int) else None
        self._layouts = LAYOUTS
        self._last_size: int | None = None  # of an epoch's last batch
        if self.batch_size and type(sampler) is BatchSampler:
            with contextlib.suppress(TypeError):  # It has no length.
                count = max(len(sampler.sampler), 1)  # type: ignore[arg-type]
                self._last_size = (count - 1) % self.batch_size + 1
                self.batch_size = min(self.batch_size, count)

    def __call__(self, batch: Any) -> int | None:
        if self._count_several:
            return self._count_several(batch)
        if self.batch_size is None or self._layouts == ["batch first"]:
            return samples_in(batch)
        sizes = _size_by_layout(batch)
        allowed = [self.batch_size]
        # Until a batch has been full, a small size may be any dimension.
        if self._layouts != LAYOUTS or (self._last_size and self.batch_size not in sizes.values()):
            allowed += [self._last_size] if self._last_size else range(1, self.batch_size)
        possible = [layout for layout in self._layouts if sizes[layout] in allowed]
        self._layouts = possible or self._layouts
        if self._last_size and any(sizes[layout] == self._last_size for layout in possible):
            return self._last_size
        return min(sizes[self._layouts[0]] or self.batch_size, self.batch_size)


def _size_by_layout(batch: Any) -> dict[str, int | None]:
    """The number of samples that the batch would hold, if it had each of the `LAYOUTS`."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    first = fields[0] if isinstance(fields, tuple | list) and fields else None
    matrix = next((leaf for leaf in _leaves_of(batch) if leaf.ndim > 1), None)
    return {
        "batch first": samples_in(batch),
        "lists as fields": len(first) if isinstance(first, tuple | list) else None,
        "time first": None if matrix is None else _size(matrix, 1),
        "list of samples": len(batch) if isinstance(batch, tuple | list) else None,
    }


def counter_of_nested(nested: Any, loaders: Sequence[object]) -> SizeOf:
    """A counter for batches that mirror `nested`: a loader, or dicts and lists of `loaders`."""
    if any(nested is loader for loader in loaders):
        return SampleCounter(nested)
    places = nested.items() if isinstance(nested, Mapping) else enumerate(nested)
    counters = {place: counter_of_nested(inner, loaders) for place, inner in places}
    return partial(_size_of_nested, counters)


def _size_of_nested(counters: Mapping[Any, SizeOf], batch: Any) -> int | None:
    if isinstance(batch, Mapping):
        is_as_loaded = batch.keys() >= counters.keys()
    else:
        is_as_loaded = isinstance(batch, Sequence) and [*counters] == [*range(len(batch))]
    # Otherwise a hook, such as on_after_batch_transfer, has made one batch of them.
    return _total(counters, batch) if is_as_loaded else samples_in(batch)


def _counter_of_several(loader: Any) -> SizeOf | None:
    if zipped := loaders_in_zip(loader):
        return partial(_total, {place: SampleCounter(each) for place, each in zipped.items()})
    mode = mode_of_combined(loader)
    if mode is None:
        return None
    # A CombinedLoader gives the batch, its number, and the number of the loader that it is from.
    if mode == "sequential":
        in_turn = [SampleCounter(each) for each in loader.flattened]
        return lambda given: in_turn[given[2]](given[0])
    together = counter_of_nested(loader.iterables, loader.flattened)
    return lambda given: together(given[0])


def _total(counters: Mapping[Any, SizeOf], batch: Any) -> int | None:
    """The samples of every loader's part, or None if a part cannot be counted."""
    total = 0
    for place, size_of in counters.items():
        if batch[place] is None:  # That loader has run out, and the others go on.
            continue
        if (size := size_of(batch[place])) is None:
            return None
        total += size
    return total


def _size(leaf: Tensor | np.ndarray, dimension: int) -> int:
    if isinstance(leaf, Tensor) and leaf.is_nested:  # It has no shape.
        return leaf.size(0)
    return int(leaf.shape[dimension])
