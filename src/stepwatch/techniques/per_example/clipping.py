"""The algebra of clipping: each example's norm, its scale, and the sum of the scaled gradients."""

from itertools import combinations_with_replacement
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stepwatch.techniques.per_example.factors import Factors, Use, build, with_positions

# A squared norm from Gram matrices is a sum of terms of both signs. Where it comes to less than
# this share of the terms' own squares, too few digits are left, and the gradient is built instead.
CANCELLATION = 1e-2
ALL_VECTORS = ""  # No parameter has this name.


class PackedGradients:
    """A chunk's per-example gradients, each in the form that is cheapest to clip.

    It empties the dict that it is made from, so that each tensor is freed as soon as it is used.
    """

    def __init__(self, uses_by_name: dict[str, list[Use]]) -> None:
        self._built: dict[str, Tensor] = {}
        self._factored: dict[str, list[Factors]] = {}
        self._biases: dict[str, str] = {}  # by the weight whose left factor is their gradient
        self._vector_sizes: dict[str, int] = {}
        vectors: list[Tensor] = []
        last_left, last_weight = None, ""
        for name in list(uses_by_name):
            uses: list[Any] = uses_by_name.pop(name)
            if len(uses) == 1 and isinstance(uses[0], Tensor):
                gradient = uses[0]
            elif _should_build(uses):
                gradient = build(uses)
            else:
                if len(uses) > 1:  # An embedding goes last, to add its few rows to the others' sum.
                    uses = sorted(map(with_positions, uses), key=attrgetter("is_lookup"))
                self._factored[name], last_left, last_weight = uses, uses[0].left, name
                continue
            like = vectors[0] if vectors else gradient
            is_alike = gradient.dtype == like.dtype and gradient.device == like.device
            if gradient is last_left and gradient.ndim == 2 and last_weight not in self._biases:
                self._biases[last_weight] = name
            elif gradient.ndim == 2 and is_alike:  # Small vectors are joined to take one kernel.
                vectors.append(gradient)
                self._vector_sizes[name] = gradient.shape[1]
            else:
                self._built[name] = gradient
        if vectors:
            self._built[ALL_VECTORS] = torch.cat(vectors, 1)

    def norms(self) -> Tensor:
        """Return each example's norm, over all the parameters together."""
        norms, sequences = [], []
        for gradient in self._built.values():
            rows = gradient if gradient.ndim == 2 else gradient.reshape(gradient.shape[0], -1)
            norms.append(vector_norm(rows, dim=1))
        for name, uses in self._factored.items():
            left, right = uses[0].left, uses[0].right
            if right.ndim == 2:
                # The norm of one outer product is the product of its factors' norms.
                left_norms = vector_norm(left, dim=1)
                norms.append(vector_norm(right, dim=1).mul_(left_norms))
                if name in self._biases:
                    norms.append(left_norms)
            else:
                sequences.append(uses)
        if sequences:
            norms.append(_norms_from_gram_matrices(sequences))
        total: Tensor = vector_norm(_stack(norms), dim=1)
        return total

    def weighted_sums(self, scales: Tensor) -> dict[str, Tensor]:
        """Return the sum over the examples of scale times gradient, for each parameter's name."""
        sums: dict[str, Tensor] = {}
        for name in list(self._built):
            gradient = self._built.pop(name)
            rows = gradient if gradient.ndim == 2 else gradient.reshape(gradient.shape[0], -1)
            sums[name] = torch.mm(scales.view(1, -1).to(rows), rows).view(gradient.shape[1:])
        if self._vector_sizes:
            vectors = sums.pop(ALL_VECTORS).split_with_sizes([*self._vector_sizes.values()])
            sums.update(zip(self._vector_sizes, vectors, strict=True))
        columns = {2: scales.view(-1, 1), 3: scales.view(-1, 1, 1)}  # by a factor's dimensions
        for name in list(self._factored):
            for use in self._factored.pop(name):
                left, right = use.left, use.right
                column = columns[right.ndim].to(right)
                if name in self._biases:
                    left = left * column
                    sums[self._biases[name]] = left.sum(0)
                elif use.is_lookup or right.shape[-1] < left.shape[-1]:  # Scale the smaller factor.
                    right = right * column
                else:
                    left = left * column
                if right.ndim == 3:
                    left, right = left.flatten(0, 1), right.flatten(0, 1)
                if use.is_lookup:
                    total = sums[name] if name in sums else right.new_zeros(use.shape)
                    sums[name] = total.index_add_(0, left, right)
                else:
                    total = torch.mm(left.t(), right)
                    total = total if len(use.shape) == 2 else total.view(use.shape)
                    sums[name] = sums[name].add_(total) if name in sums else total
        return sums


def scales_for(norms: Tensor, max_norm: float) -> Tensor:
    """Return `min(1, max_norm / norm)` for each example."""
    return torch.div(max_norm, norms.clamp(min=max_norm))


def _should_build(uses: list[Use]) -> bool:
    """Whether one parameter's gradient is no larger than its factors or their Gram matrix."""
    positions = factor_size = 0
    for use in uses:
        if isinstance(use, Tensor):
            return True
        positions += use.positions
        factor_size += (use.left.numel() + use.right.numel()) // use.count
    return uses[0].shape.numel() <= max(factor_size, positions**2)


def _norms_from_gram_matrices(weights: list[list[Factors]]) -> Tensor:
    """Return each example's norm over these weights, without building their gradients.

    A squared norm is a sum, over all pairs of positions, of the dot product of their left factors
    times that of their right factors.
    """
    terms: dict[tuple[Any, ...], Tensor] = {}  # Those of one shape are added up as they come.
    for uses in weights:
        for one, other in combinations_with_replacement(uses, 2):
            rights, lefts = torch.bmm(one.right, other.right.mT), _gram_matrix(one.left, other.left)
            key = one is other, rights.shape, rights.dtype, rights.device
            terms[key] = terms[key].addcmul_(rights, lefts) if key in terms else rights.mul_(lefts)
    shares, diagonals = [], []
    for (is_one_use, *_), term in terms.items():
        if is_one_use:
            shares.append(term.sum((1, 2)))
            diagonals.append(term.diagonal(dim1=1, dim2=2).sum(1))
        else:  # A pair of two uses also stands for its mirror image.
            shares.append(2 * term.sum((1, 2)))
    squares = _stack(shares).sum(1)
    norms = squares.clamp(min=0).sqrt()
    for row in (squares < CANCELLATION * _stack(diagonals).sum(1)).nonzero().flatten().tolist():
        exact = []
        for uses in weights:
            alone = [Factors(use.shape, use.left[row], use.right[row], count=1) for use in uses]
            exact.append(vector_norm(build(alone)))
        norms[row] = vector_norm(_stack(exact))
    return norms


def _gram_matrix(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product of each pair of positions. `b`, or both, may hold indices."""
    if a.ndim == 2 and b.ndim == 2:
        return a.unsqueeze(2) == b.unsqueeze(1)
    if b.ndim == 2:
        return a.gather(2, b.unsqueeze(1).expand(-1, a.shape[1], -1))
    return torch.bmm(a, b.mT)


def _stack(tensors: list[Tensor]) -> Tensor:
    """Stack tensors as columns. They may be on several devices, as a model's layers may be."""
    return torch.stack([*map(methodcaller("to", tensors[0].device), tensors)], dim=-1)
