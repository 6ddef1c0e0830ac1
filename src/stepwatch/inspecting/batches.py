"""Batches of any shape: tensors inside tuples, lists, dicts and plain objects."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _leaves_of(batch: Any, seen: set[int] | None = None) -> Iterator[Tensor | np.ndarray]:
    seen = set() if seen is None else seen
    if isinstance(batch, Tensor | np.ndarray):
        yield batch
    elif id(batch) not in seen and not callable(batch):
        seen.add(id(batch))
        parts: Iterable[Any]
        if isinstance(batch, Mapping):
            parts = batch.values()
        else:
            parts = (
                batch
                if isinstance(batch, tuple | list)
                else getattr(batch, "__dict__", {}).values()
            )
        for part in parts:
            yield from _leaves_of(part, seen)


def samples_in(batch: Any) -> int | None:
    """The commonest first dimension in the batch, and on a tie the first. None if there is none."""
    sizes = Counter(_size(leaf, 0) for leaf in _leaves_of(batch) if leaf.ndim)
    if sizes:
        return int(sizes.most_common(1)[0][0])
    is_texts = isinstance(batch, tuple | list) and all(isinstance(each, str) for each in batch)
    return len(batch) if is_texts else None


class SampleCounter:
    """Counts batches from one loader. If that states its batch size, the first full batch shows
    where to look: some are sequence-first, and some are tuples with an entry for each sample."""

    def __init__(self, loader: object) -> None:
        sampler = getattr(loader, "batch_sampler", None)
        stated = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
        self.stated = stated if isinstance(stated, int) else None
        self._place: int | None = None

    def __call__(self, batch: Any) -> int | None:
        if self.stated is None or self._place == 0:
            return samples_in(batch)
        parts = list(batch.values()) if isinstance(batch, Mapping) else batch
        inner = parts[0] if isinstance(parts, tuple | list) and parts else None
        wide = next((leaf for leaf in _leaves_of(batch) if leaf.ndim > 1), None)
        lengths = [len(each) if isinstance(each, tuple | list) else None for each in (inner, batch)]
        sizes = [
            samples_in(batch),
            lengths[0],
            None if wide is None else _size(wide, 1),
            lengths[1],
        ]
        if self._place is None and self.stated in sizes:
            self._place = sizes.index(self.stated)
        return min(sizes[self._place or 0] or self.stated, self.stated)


def bytes_in(batch: Any) -> int:
    return sum(leaf.nbytes for leaf in _leaves_of(batch) if _is_dense(leaf))


def copy_of(batch: Any) -> Any:
    """One that a step may change. A slice of a large tensor is copied without the rest of it."""
    copies: dict[int, Any] = {}
    for leaf in _leaves_of(batch):
        if isinstance(leaf, Tensor):
            clone = leaf.detach().clone()
            pinned = (
                _is_dense(leaf) and leaf.is_cpu and torch.cuda.is_initialized() and leaf.is_pinned()
            )
            clone = clone.pin_memory() if pinned else clone
            copies[id(leaf)] = clone.requires_grad_(leaf.requires_grad)
    try:
        return copy.deepcopy(batch, copies)
    except (TypeError, RuntimeError):  # It holds something like an open file.
        return batch


def _is_dense(leaf: Tensor | np.ndarray) -> bool:
    return not isinstance(leaf, Tensor) or (leaf.layout == torch.strided and not leaf.is_nested)


def _size(leaf: Tensor | np.ndarray, dimension: int) -> int:
    if isinstance(leaf, Tensor) and leaf.is_nested:  # It has no shape.
        return leaf.size(0)
    return int(leaf.shape[dimension])
