"""Notices values that may change, from one step to the next, which row belongs to which example.

The row probe, in `probes.hooks`, costs two more backward passes, so its answer is kept. That is
sound for a later call with the same functions and shapes, unless a value steers them differently.
A value can steer by being read into Python, by being an index, or by weighting rows that have been
moved or mixed. Each call that allows one of those is:

- noted: the values go into the key under which the answer is kept, so other values probe afresh;
- within rows: it picks from each row of its first dimension, whatever the index holds. The probe
  then also shows that the whole of each such row is one example's;
- unpredictable, as is any call that can move rows. The probe then runs every time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stepwatch._torch.trees import taken_apart, tensors_in

READING = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "nonzero"}
GATHERING = {"gather", "take_along_dim", "index_select"}
INDEXING = {"__getitem__", "__setitem__", "roll", "flip", *GATHERING}
CUTTING = {"split", "tensor_split", "narrow"}
# These can mix rows only where two of their arguments come from the batch.
MIXING = {"matmul", "__matmul__", "mm", "bmm", "einsum", "tensordot", "linear", "embedding"}
UNPREDICTABLE = {
    *("numpy", "__array__", "sort", "argsort", "msort", "topk", "unique", "argwhere"),
    *("take", "masked_select", "masked_scatter", "repeat_interleave", "put"),
    *("scatter", "scatter_add", "scatter_reduce", "_pack_padded_sequence", "_pad_packed_sequence"),
    *("index_add", "index_copy", "index_put", "index_reduce"),
}
STEERING = READING | INDEXING | CUTTING | UNPREDICTABLE | {f"{name}_" for name in UNPREDICTABLE}
MAX_NOTED = 2**20  # numbers in one tensor


class Steering:
    """What steered the rows in one forward pass, on a batch of `size` examples."""

    def __init__(self, size: int) -> None:
        self.values: list[str] = []  #: The noted values.
        #: The tensors that were picked from within rows, each with an empty one of its shape.
        self.picked_from: list[tuple[GradientEdge, Tensor]] = []
        self.is_unpredictable = False
        self._size = size

    def observe(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take note of a `STEERING` or `MIXING` call on tensors from the batch, before it runs."""
        rest = (*args[1:], *kwargs.values())
        if not args:
            self.is_unpredictable = True
        elif name in READING | CUTTING:
            self._note(args[:1] if name in READING else rest)
        elif name in MIXING:
            # Only a batched product keeps the rows of its first dimension apart.
            if any(each.ndim < 3 or len(each) % self._size for each in tensors_in((args, kwargs))):
                self.is_unpredictable = True
        elif name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if index and _moves_rows(index[0]):
                self.is_unpredictable = True
            picks = name == "__getitem__" and _picks_within_rows(args[0], index)
            self._note(index[:1] if picks and self._pick_from(args[0]) else index)
        elif name in INDEXING:
            given = taken_apart(rest[1:] if name == "roll" else rest)[1].leaves  # not the shifts
            axes = [axis % (args[0].ndim or 1) for axis in given if isinstance(axis, int)] or [0]
            within = name in GATHERING and 0 not in axes
            if 0 in axes and all(map(_moves_rows, tensors_in(rest))):
                self.is_unpredictable = True
            if within and not args[0].requires_grad:  # Such a lookup acts only through its result.
                rest = (getattr(torch, name)(*args, **kwargs),)
            self._note(axes if within and self._pick_from(args[0]) else rest)
        else:
            self.is_unpredictable = True

    def _pick_from(self, tensor: Tensor) -> bool:
        """Keep a tensor for the row probe, if it has the gradient and rows that the probe needs."""
        if not tensor.requires_grad or len(tensor) % self._size:
            return False
        self.picked_from.append((get_gradient_edge(tensor), tensor.new_empty(1).expand_as(tensor)))
        return True

    def _note(self, values: Any) -> None:
        for value in values:
            if not isinstance(value, Tensor):
                self.values.append(repr(value))
            elif value.numel() <= MAX_NOTED:
                content = value.detach().cpu().double().numpy().tobytes()
                self.values.append(f"{value.shape}{hash(content)}")
            else:
                self.is_unpredictable = True


def _moves_rows(index: Any) -> bool:
    """Whether this index into the first dimension can give a row from another place."""
    if isinstance(index, Tensor) and index.ndim and index.dtype != torch.bool:
        return bool((index.movedim(0, -1) != torch.arange(len(index), device=index.device)).any())
    return isinstance(index, Tensor | list) or (isinstance(index, slice) and index != slice(None))


def _picks_within_rows(tensor: Tensor, index: tuple[Any, ...]) -> bool:
    """Whether the index has a tensor, and its first entry alone says which rows are read."""
    dtypes = {getattr(each, "dtype", None) for each in index if isinstance(each, Tensor | list)}
    if not dtypes or dtypes & {torch.bool, torch.uint8}:
        return False
    return index[0] is not None and (index[0] is not Ellipsis or len(index) <= tensor.ndim)
