"""Batches of any shape: tensors inside tuples, lists, dicts and plain objects."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def leaves_of(batch: Any, seen: set[int] | None = None) -> Iterator[Tensor | np.ndarray]:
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
            yield from leaves_of(part, seen)


def samples_in(batch: Any) -> int | None:
    """The commonest first dimension in the batch, and on a tie the first. None if there is none."""
    sizes = Counter(leaf.shape[0] for leaf in leaves_of(batch) if leaf.ndim)
    if sizes:
        return int(sizes.most_common(1)[0][0])
    is_texts = isinstance(batch, tuple | list) and all(isinstance(each, str) for each in batch)
    return len(batch) if is_texts else None


def bytes_in(batch: Any) -> int:
    return sum(leaf.nbytes for leaf in leaves_of(batch) if _is_dense(leaf))


def copy_of(batch: Any) -> Any:
    """One that a step may change. A slice of a large tensor is copied without the rest of it."""
    copies: dict[int, Any] = {}
    for leaf in leaves_of(batch):
        if isinstance(leaf, Tensor):
            clone = leaf.detach().clone()
            pinned = leaf.is_cpu and torch.cuda.is_initialized() and leaf.is_pinned()
            clone = clone.pin_memory() if pinned else clone
            copies[id(leaf)] = clone.requires_grad_(leaf.requires_grad)
    try:
        return copy.deepcopy(batch, copies)
    except (TypeError, RuntimeError):  # It holds something like an open file.
        return batch


def _is_dense(leaf: Tensor | np.ndarray) -> bool:
    return not isinstance(leaf, Tensor) or leaf.layout == torch.strided
