"""Numerical error: how far some tensors are from others, by norms that do not overflow."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# Squares overflow in these, so norms are taken in float32 or better.
NARROW = (torch.float16, torch.bfloat16)


def length(tensors: Iterable[Tensor]) -> float:
    """The Euclidean norm of all the tensors together."""
    return math.hypot(*(torch.linalg.vector_norm(widened(each)).item() for each in tensors))


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The norm of the difference, over the norm of what was expected."""
    error = length(widened(a) - widened(b) for a, b in zip(found, expected, strict=True))
    if norm := length(expected):
        return error / norm
    return math.inf if error else 0.0


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32, unless its dtype is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
