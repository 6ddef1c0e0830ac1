"""Norms that do not overflow, and how far one list of tensors is from another."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# Squares overflow in these, so norms are taken in float32 or better.
NARROW = (torch.float16, torch.bfloat16)


def length(tensors: Iterable[Tensor]) -> float:
    """The Euclidean norm of them all together."""
    return math.hypot(*(torch.linalg.vector_norm(widened(each)).item() for each in tensors))


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The length of the difference, over the length of what was expected."""
    gap = length(widened(a) - widened(b) for a, b in zip(found, expected, strict=True))
    whole = length(expected)
    return gap / whole if whole else math.inf if gap else 0.0


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
