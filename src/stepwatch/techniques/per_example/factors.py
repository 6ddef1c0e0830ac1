"""Per-example gradients that are kept as the factors of a matrix product, and not built."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Factors:
    """A matrix's gradient for each of `count` examples: `left[example].T @ right[example]`.

    Both factors are (examples, positions, features), or (examples, features) where an example has
    one position. For an embedding, `left` has indices in place of one-hot features.
    """

    def __init__(self, shape: torch.Size, left: Tensor, right: Tensor, count: int) -> None:
        self.is_lookup = left.ndim == 1
        if self.is_lookup or right.shape[0] > count:  # The rows are one example after another.
            left = left.view(count, -1, *left.shape[1:])
            right = right.view(count, -1, right.shape[1])
        self.shape, self.left, self.right, self.count = shape, left, right, count
        self.positions = right.shape[1] if right.ndim == 3 else 1


#: The gradients from one use of a parameter. A tensor has the shape (examples, *parameter.shape).
Use = Factors | Tensor
#: How many examples a chunk has, and all the uses of each parameter, by its name.
Chunk = tuple[int, dict[str, list[Use]]]


def with_positions(use: Factors) -> Factors:
    """Return factors that have a dimension for the positions, even if there is only one."""
    if use.right.ndim == 3:
        return use
    return Factors(use.shape, use.left.unsqueeze(1), use.right.unsqueeze(1), use.count)


def build(uses: Sequence[Use]) -> Tensor:
    """Return each example's whole gradient, summed over the uses of one parameter."""
    total = None
    for use in uses:
        if isinstance(use, Factors):
            left, right, shape = use.left, use.right, (use.count, *use.shape)
            if use.is_lookup:
                indices = left.unsqueeze(2).expand_as(right)
                use = right.new_zeros(shape).scatter_add_(1, indices, right)
            elif right.ndim == 2:
                use = (left.unsqueeze(2) * right.unsqueeze(1)).reshape(shape)
            else:
                use = torch.bmm(left.mT, right).view(shape)
        total = use if total is None else total + use
    assert total is not None
    return total
